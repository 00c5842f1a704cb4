"""The `stepring` command. Only the chosen subcommand is imported, which keeps `health` quick."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from executor.errors import Fault

COMMANDS = {
    "serve": "run the daemon",
    "check": "print what `serve` would run with the same flags, or every problem",
    "doctor": "check this machine's driver, devices, versions, limits and ports",
    "health": "exit 0 if a daemon is healthy, and 1 if it is not",
    "status": "show a daemon's state, model and workers",
    "generate": "generate text through a daemon, with the reference scheduler",
    "link": "add, remove or list a decode instance's links to prefill instances",
    "role": "show an instance's role, or change it once it is drained",
    "lora": "load, unload or list a daemon's LoRA adapters",
    "weights": "replace a daemon's weights without a restart",
    "profile": "start or stop a trace of every rank's steps",
    "gateway": "serve OpenAI's HTTP API in front of one or more daemons",
    "recover": "pause, restart or resume a daemon's devices, with MindIE's recovery commands",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    # gRPC's core would print lines of its own about events that we report in plain words.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    name = _choose_command(arguments[:1])
    try:
        command = importlib.import_module(f"executor.cli.{name}")
        from stepring.errors import StepringError

        parser = argparse.ArgumentParser(
            f"stepring {name}", description=COMMANDS[name], allow_abbrev=False
        )
        try:
            exit_code: int = command.run(parser, arguments[1:])
            sys.stdout.flush()
        except (Fault, StepringError) as error:
            for problem in getattr(error, "problems", [error]):
                print(f"stepring {name}: {problem}", file=sys.stderr)
            return getattr(error, "exit_code", 1)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # As after `| head`. Python would try to flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"stepring {name}: {error}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return exit_code


def _choose_command(first: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(
        "stepring", description="An inference executor daemon for large language models."
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    chosen = parser.parse_args(first)
    if chosen.version:
        from importlib.metadata import version

        print(f"stepring {version('stepring')}")
        parser.exit()
    if not chosen.command:
        parser.exit(2, parser.format_help())
    return str(chosen.command)
