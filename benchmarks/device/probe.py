"""Writes what the device is, and vLLM's default step for it, as JSON: DEVICE FILE.

It is a program of its own, since a process that has opened a device holds some of its memory.
"""

import json
import sys
from pathlib import Path

import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext

DRIVER_FILES = {
    "cuda": "/proc/driver/nvidia/version",
    "npu": "/usr/local/Ascend/driver/version.info",
}


def main(device: str, file: str) -> None:
    step_tokens, _ = EngineArgs.get_batch_defaults(world_size=1)
    facts = {"device": device, "step tokens": step_tokens[UsageContext.OPENAI_API_SERVER]}
    if device != "cpu":
        if device == "npu":
            import torch_npu  # noqa: F401
        found = torch.get_device_module(device).get_device_properties(0)
        facts |= {"device": found.name, "device memory": f"{found.total_memory / 2**30:.0f} GiB"}
        if (driver := Path(DRIVER_FILES[device])).exists():
            facts["driver"] = " ".join(driver.read_text().partition("\n")[0].split())
    Path(file).write_text(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
