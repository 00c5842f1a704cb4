"""Who pins a worker to cores: stepring, torch_npu or vllm-ascend, and never two of them.

vllm-ascend divides the cores that a worker may use among all the machine's NPUs, so after
stepring's binding it would leave a worker a share of its share. Its binding is on by default.
"""

import json
import os

from stepring.v1.worker_pb2 import Findings
from workers.platform.ascend.software import uses_vllm


def choose_binder(findings: Findings) -> None:
    """Changes the spec so that stepring binds, unless the user has asked another to."""
    spec = findings.spec
    other = ""
    if os.environ.get("CPU_AFFINITY_CONF", "0") not in ("", "0"):
        other = "torch_npu, as CPU_AFFINITY_CONF asks"
    if uses_vllm(spec):
        options = json.loads(spec.backend_options or "{}")
        config = options.setdefault("additional_config", {})
        # The backend refuses any other type.
        if isinstance(config, dict) and config.setdefault("enable_cpu_binding", False):
            other = "vllm-ascend, as enable_cpu_binding asks"
        spec.backend_options = json.dumps(options)
    if other and spec.bind_cpus:
        spec.bind_cpus = False
        findings.notes.append(f"Workers are bound to cores by {other}.")
