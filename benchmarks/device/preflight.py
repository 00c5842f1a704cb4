"""Finds out whether a race can be run here, before any weights are written."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.machine import ROOT, VLLM_OFF_THE_NETWORK
from tests.daemon import environment

TIMEOUT = 600


class CannotRace(Exception):
    pass


def check_device(device: str | None, model: Path) -> dict[str, Any]:
    """Gives the probe's facts and the device's `kind`. The model needs only its config.json."""
    flags = ["--model", str(model), "--backend", "vllm", *(["--device", device] if device else [])]
    check = _python("executor", "check", "--json", *flags)
    if not check.stdout:
        raise CannotRace(f"`stepring check` failed: {check.stderr.strip()}")
    plan = json.loads(check.stdout)
    if not device and plan["device"] == "cpu":
        raise CannotRace("there is no GPU or NPU here. DEVICE=cpu makes a small smoke run")
    if check.returncode:
        raise CannotRace("\n".join(plan["problems"]) or check.stderr.strip())
    with tempfile.NamedTemporaryFile("r") as file:
        probe = _python("benchmarks.device.probe", plan["device"], file.name)
        if probe.returncode:
            raise CannotRace(f"vLLM could not inspect the device:\n{probe.stderr.strip()}")
        return {"kind": plan["device"], **json.load(file)}


def _python(module: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", module, *arguments],
        cwd=ROOT,
        env=environment(**VLLM_OFF_THE_NETWORK),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
