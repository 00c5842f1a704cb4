"""Gathers the checks of the driver, CANN and HCCL."""

from stepring.v1.worker_pb2 import Findings
from workers.platform.ascend import binding, devices, hccl, software


def check(findings: Findings) -> None:
    """Adds all that keeps `findings.spec` from running on this machine's NPUs."""
    spec = findings.spec
    findings.faults.extend(devices.faults())
    findings.problems.extend(devices.problems(spec.device_ids))
    findings.problems.extend(software.problems(with_vllm=software.uses_vllm(spec)))
    if max(spec.dp, spec.pp, spec.cp, spec.tp) > 1:
        findings.problems.extend(hccl.problems())
    binding.choose_binder(findings)
