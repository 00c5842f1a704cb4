"""Which device a spec gets, and whether this machine can offer it."""

from stepring.v1.worker_pb2 import Findings
from workers.platform import ascend, cuda


def check(findings: Findings) -> None:
    """Chooses the spec's device if it is empty, and adds what keeps it from being used."""
    spec = findings.spec
    if not spec.device:
        spec.device = "npu" if ascend.present() else "cuda" if cuda.present() else "cpu"
    if spec.device == "npu":
        ascend.check(findings)
    elif spec.device == "cuda":
        cuda.check(findings)
    elif spec.device != "cpu":
        findings.problems.append(f"there is no device {spec.device!r}: use cpu, cuda or npu")
