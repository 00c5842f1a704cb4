"""What is particular to Ascend NPUs. Importing this package loads neither torch nor torch_npu."""

from stepring.v1.worker_pb2 import Findings
from workers.platform.ascend import binding, devices, hccl, software
from workers.platform.ascend.devices import present
from workers.platform.ascend.failures import failure_kind
from workers.platform.ascend.software import hide, load

__all__ = ["check", "failure_kind", "hide", "load", "present"]


def check(findings: Findings) -> None:
    """Adds all that keeps `findings.spec` from running on this machine's NPUs."""
    spec = findings.spec
    findings.faults.extend(devices.faults())
    findings.problems.extend(devices.problems(spec.device_ids))
    findings.problems.extend(software.problems(with_vllm=software.uses_vllm(spec)))
    if spec.dp * spec.cp * spec.tp > 1:
        findings.problems.extend(hccl.problems())
    binding.choose_binder(findings)
