"""`python -m workers.doctor PARENT_PID`: examines the devices for `stepring doctor`.

It reads a Spec as JSON, and prints a JSON object on its last line: for each topic, `facts`,
`warnings` and `problems`. It is a process apart, since a broken driver can hang or crash it.
"""

import json
import sys
from collections.abc import Sequence

from google.protobuf import json_format

from stepring.v1.worker_pb2 import Findings, Spec
from workers.platform.process import prepare

Topic = dict[str, Sequence[str]]


def main(parent_pid: str) -> None:
    prepare(int(parent_pid))  # sets variables that torch reads as it is imported
    from workers.backends import registry
    from workers.backends.vllm import checks as vllm_checks
    from workers.platform import checks, cpu, inventory, memory

    findings = Findings(spec=json_format.Parse(sys.stdin.read(), Spec()))
    spec, is_chosen = findings.spec, bool(findings.spec.device)
    checks.check(findings)
    problems = [*findings.faults, *findings.problems]
    devices: Topic = {
        "facts": [] if problems else [inventory.devices(spec.device)],
        "warnings": list(findings.notes),
        "problems": problems,
    }
    driver: Topic = {
        "facts": list(inventory.drivers()) or ["none"],
        "warnings": [] if is_chosen or spec.device != "cpu" else list(inventory.unused_cards()),
    }

    findings.ClearField("notes")
    spec.backend = spec.backend or registry.default(findings)
    unfit = vllm_checks.installation_problem(spec.device) if spec.backend == "vllm" else ""
    backend: Topic = {
        "facts": [spec.backend if spec.backend in registry.BUILT_IN else "the user's own"],
        "warnings": list(findings.notes),
        "problems": [unfit] if unfit else [],
    }
    free = memory.format_bytes(memory.available_host_bytes())
    host: Topic = {"facts": [f"{cpu.usable_cores()} cores and {free} of free memory to use"]}
    topics = {"driver": driver, "devices": devices, "backend": backend, "host": host}
    print("\n" + json.dumps({"device": spec.device, "topics": topics}))


if __name__ == "__main__":
    main(*sys.argv[1:])
