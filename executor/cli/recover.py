import argparse
import json
from collections.abc import Sequence

from executor.cli.table import print_table
from executor.cli.target import add_target, connect, ranged
from stepring.timeouts import RECOVER_TIMEOUT
from stepring.v1 import executor_pb2 as pb

# Each command's name here, its name in MindIE, and its number.
COMMANDS = (
    ("pause", "CMD_PAUSE_ENGINE", pb.RECOVERY_COMMAND_PAUSE),
    ("pause-network", "CMD_PAUSE_ENGINE_ROCE", pb.RECOVERY_COMMAND_PAUSE_NETWORK),
    ("clear-transfers", "CMD_CLEAR_TRANSER", pb.RECOVERY_COMMAND_CLEAR_TRANSFERS),
    ("reinit", "CMD_REINIT_NPU", pb.RECOVERY_COMMAND_REINIT),
    ("resume", "CMD_START_ENGINE", pb.RECOVERY_COMMAND_RESUME),
)
BY_NAME = {name: number for *names, number in COMMANDS for name in names}


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    listed = ", ".join(f"{name} ({mindie})" for name, mindie, _ in COMMANDS)
    parser.add_argument("command", choices=BY_NAME, metavar="COMMAND", help=listed)
    add_target(parser)
    parser.add_argument(
        "--timeout",
        metavar="S",
        type=ranged(float, 0.001, 10**6),
        default=RECOVER_TIMEOUT,
        help="seconds to wait for the results; the command goes on regardless",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags = parser.parse_args(arguments)
    with connect(flags) as client:
        response = client.recover(BY_NAME[flags.command], flags.timeout)

    state = pb.State.Name(response.state).removeprefix("STATE_").lower()
    results = [
        {field.name: getattr(result, field.name) for field in result.DESCRIPTOR.fields}
        for result in response.results
    ]
    if flags.json:
        print(json.dumps({"state": state, "results": results}, indent=2))
    else:
        print(f"the daemon is {state}")
        print_table([row | {"ok": "yes" if row["ok"] else "NO"} for row in results])
    return 0 if all(result.ok for result in response.results) else 1
