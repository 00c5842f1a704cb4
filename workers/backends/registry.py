"""Picks the backend. Each is imported only once chosen, as it may need other packages."""

import pkgutil
from importlib.util import find_spec

from stepring.v1.worker_pb2 import Findings, Spec
from workers.backends.base import Backend
from workers.backends.vllm import checks as vllm_checks
from workers.backends.vllm.quantization import modelslim_problems
from workers.errors import ConfigError
from workers.speculation import checks as speculation_checks

BUILT_IN = {
    "torch": "workers.backends.torch:TorchBackend",
    "vllm": "workers.backends.vllm:VllmBackend",
}
SPLIT = "workers.backends.torch.split:SplitBackend"
DRAFTING = "workers.backends.torch.drafting:DraftingBackend"


def find(name: str) -> type[Backend]:
    """`name` is a built-in backend's, or `module:Class`."""
    try:
        backend: type[Backend] = pkgutil.resolve_name(BUILT_IN.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"backend {name!r} cannot be imported: {error}") from error
    return backend


def for_spec(spec: Spec) -> type[Backend]:
    if (spec.backend, spec.speculation.method) == ("torch", "draft"):
        return find(DRAFTING)
    return find(SPLIT if spec.HasField("split") else spec.backend)


def choose(findings: Findings) -> None:
    spec, is_split = findings.spec, findings.spec.HasField("split")
    spec.backend = spec.backend or ("torch" if is_split else default(findings))
    if not spec.HasField("overlap"):
        # A cpu computes as it is called, and a layerwise pair's passes go through the host.
        spec.overlap = spec.device != "cpu" and not is_split
    if is_split and spec.backend != "torch":
        findings.problems.append(
            f"the {spec.backend} backend cannot run a layerwise "
            f"{'edge' if spec.split.is_edge else 'cloud'}. Use --backend torch, or another --role"
        )
    speculation_checks.choose(findings)


def check(findings: Findings) -> None:
    choose(findings)
    # On a device stack that is broken, a backend would only fail less clearly.
    if not findings.problems:
        spec = findings.spec
        spec.no_images = f"the {spec.backend} backend runs text alone; use --backend vllm"
        for_spec(spec).check(findings)
        if spec.max_images and not spec.limits.max_images:
            findings.problems.append(f"--max-images cannot be met: {spec.no_images}")
        findings.problems.extend(modelslim_problems(findings.spec))


def dry_run(findings: Findings, *, is_load_near: bool = True) -> None:
    if not (findings.problems or findings.faults):
        for_spec(findings.spec).dry_run(findings, is_load_near=is_load_near)


def default(findings: Findings) -> str:
    spec = findings.spec
    if spec.device == "npu" and find_spec("vllm_ascend"):
        return "vllm"
    if spec.device != "cuda":
        return "torch"
    if not vllm_checks.is_installed():
        return "torch"
    # Without its GPUs the start ends here anyway, and they cannot be asked what they support.
    if findings.problems or findings.faults:
        return "vllm"
    if obstacle := next(vllm_checks.obstacles_on_cuda(spec), ""):
        findings.notes.append(f"using the torch backend, though vLLM is installed: {obstacle}")
        return "torch"
    return "vllm"
