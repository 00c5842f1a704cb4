"""The file for a bug report. Only what is listed here gets in, so no secret needs to be spotted."""

import os
import typing
from collections.abc import Sequence
from typing import Any, Literal

from executor.config.settings import Settings
from executor.doctor import versions
from executor.doctor.finding import Finding

WITHHELD = "(withheld)"
VARIABLES = (
    "ASCEND_LAUNCH_BLOCKING",
    "ASCEND_RT_VISIBLE_DEVICES",
    "CPU_AFFINITY_CONF",
    "CUDA_VISIBLE_DEVICES",
    "GLOO_SOCKET_IFNAME",
    "HCCL_BUFFSIZE",
    "HCCL_CONNECT_TIMEOUT",
    "HCCL_OP_EXPANSION_MODE",
    "HCCL_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "OMP_NUM_THREADS",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NPU_ALLOC_CONF",
    "SOC_VERSION",
    "TASK_QUEUE_ENABLE",
)


def make(settings: Settings, findings: Sequence[Finding]) -> dict[str, Any]:
    return {
        "findings": [
            {
                "topic": each.topic,
                "verdict": each.verdict,
                "text": each.text if each.is_shareable else WITHHELD,
            }
            for each in findings
        ],
        "packages": versions.installed(),
        "settings": {
            key: value if _is_shareable(key, value) else WITHHELD
            for key, value in settings
            if key in settings.model_fields_set and value != ""
        },
        "variables": {name: os.environ[name] for name in VARIABLES if name in os.environ},
    }


def _is_shareable(key: str, value: object) -> bool:
    """Numbers, switches and choices from a list. Free text never is."""
    if isinstance(value, tuple):
        return all(isinstance(each, int) for each in value)
    kind = Settings.model_fields[key].annotation
    is_choice = Literal in map(typing.get_origin, (kind, *typing.get_args(kind)))
    return isinstance(value, int | float) or is_choice
