"""Asks a worker's process about the driver, the devices and the backend."""

import json
import os
import subprocess
import sys
from typing import Literal

from google.protobuf import json_format

from executor.config.settings import Settings
from executor.doctor.finding import Finding
from stepring.v1.worker_pb2 import Spec

TIMEOUT = 180
VERDICTS: dict[str, Literal["ok", "warning", "problem"]] = {
    "facts": "ok",
    "warnings": "warning",
    "problems": "problem",
}


def examine(settings: Settings, device_ids: list[int]) -> tuple[str, list[Finding]]:
    """Also gives the kind of device that a daemon would use, if that is found."""
    spec = Spec(
        device=settings.device or "",
        device_ids=device_ids,
        backend=settings.backend or ("torch" if settings.is_layerwise else ""),
        dtype=settings.dtype or "float16",  # which every device takes; the model's is not known
        bind_cpus=settings.bind_cpus,
        backend_options=json.dumps(settings.backend_options),
        model_config="{}",
        tp=settings.tp,
        cp=settings.cp,
        pp=settings.pp,
        dp=1,
    )
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "workers.doctor", str(os.getpid())],
            input=json_format.MessageToJson(spec),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        text = f"no answer in {TIMEOUT} s. If nvidia-smi or npu-smi hangs too, reload the driver"
        return spec.device, [Finding("devices", "problem", text, is_shareable=True)]
    # A driver may print too, also as the process ends.
    answers = [line for line in child.stdout.splitlines() if line.startswith('{"device"')]
    if not answers:
        last = "\n".join(child.stderr.strip().splitlines()[-1:])
        text = (
            f"importing torch and asking for the devices ended with code {child.returncode}. "
            f"Install torch, and the driver that it was built for, again. {last}"
        )
        return spec.device, [Finding("devices", "problem", text)]
    answer = json.loads(answers[-1])
    return answer["device"], [
        Finding(topic, VERDICTS[kind], text, is_shareable=True)
        for topic, found in answer["topics"].items()
        for kind, texts in found.items()
        for text in texts
    ]
