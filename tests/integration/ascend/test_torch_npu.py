"""Holds stepring and the double to the real torch_npu, which can be read but not imported."""

import ast
import functools
import re
from importlib import metadata
from pathlib import Path

import pytest
import torch
import yaml
from torch import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from stepring.v1.worker_pb2 import Failure
from tests.checkpoints import tiny_checkpoint
from tests.integration.ascend.emulated import DOUBLE, checked, generate, sequence, start
from workers.backends.vllm.blocks import KvBlocks
from workers.distributed.groups import COLLECTIVES
from workers.errors import ConfigError
from workers.placement import Placement
from workers.platform import ascend
from workers.platform.ascend import devices
from workers.platform.failures import failure_kind

REAL = Path(metadata.distribution("torch-npu").locate_file("torch_npu"))
DOUBLED = DOUBLE / "torch_npu"


@functools.cache
def binaries():
    return b"".join(file.read_bytes() for file in [*REAL.glob("_C.*.so"), *REAL.glob("lib/*.so")])


def definitions(body):
    found = {}
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign):
            found |= {target.id: node for target in node.targets if isinstance(target, ast.Name)}
    return found


def module(file):
    """What it defines, and what it imports from its own package."""
    body, found = ast.parse(file.read_text()).body, {}
    for node in body:
        if isinstance(node, ast.ImportFrom) and node.level == 1 and node.module:
            source, names = file.with_name(f"{node.module}.py"), {n.name for n in node.names}
            if source.exists():
                offered = definitions(ast.parse(source.read_text()).body)
                found |= {k: v for k, v in offered.items() if names & {k, "*"}}
    return found | definitions(body)


def parameters(function):
    return [argument.arg for argument in function.args.args]


def assert_has_no_more(doubled, real):
    for name, node in doubled.items():
        if name.startswith("_") and not isinstance(node, ast.FunctionDef):
            continue  # the double's own state
        counterpart = real["__new__" if name == "__init__" and "__new__" in real else name]
        if isinstance(node, ast.ClassDef):
            assert_has_no_more(definitions(node.body), definitions(counterpart.body))
        elif isinstance(node, ast.FunctionDef):
            ours, theirs = (
                [each for each in parameters(function) if each not in ("self", "cls")]
                for function in (node, counterpart)
            )
            assert ours == theirs[: len(ours)], name
            named = {each.arg for each in counterpart.args.kwonlyargs}
            assert {each.arg for each in node.args.kwonlyargs} <= named, name


def doubled_definitions(name):
    return definitions(ast.parse((DOUBLED / name).read_text()).body)


def files(pattern):
    return sorted(str(file.relative_to(DOUBLED)) for file in DOUBLED.glob(pattern))


@pytest.mark.parametrize("name", files("[!_]*/**/*.py"))
def test_the_doubles_modules_have_nothing_that_the_real_ones_lack(name):
    assert_has_no_more(doubled_definitions(name), module(REAL / name))


@pytest.mark.parametrize("name", files("_C/*.py"))
def test_the_doubles_native_classes_are_in_the_real_library(name):
    for each in doubled_definitions(name):
        assert each.encode() + b"\0" in binaries()


def assert_fits_schema(function, library):
    pattern = rb"\0(?:npu::)?(" + function.name.encode() + rb"\(Tensor[^\0]*\) *-> [^\0]+)"
    schema = torch._C.parse_schema(re.search(pattern, library)[1].decode())
    positional = [each.name for each in schema.arguments if not each.kwarg_only]
    assert parameters(function) == positional[: len(parameters(function))]
    assert {each.arg for each in function.args.kwonlyargs} <= {a.name for a in schema.arguments}


@pytest.mark.parametrize("name", doubled_definitions("__init__.py"))
def test_the_doubles_kernels_have_the_real_schemas(name):
    assert_fits_schema(doubled_definitions("__init__.py")[name], binaries())


@pytest.mark.parametrize("name", ["moe_gating_top_k", "npu_moe_init_routing_custom"])
def test_the_doubles_of_vllm_ascends_kernels_have_the_real_schemas(name):
    [library] = REAL.parent.glob("vllm_ascend/vllm_ascend_C.*.so")
    source = ast.parse((DOUBLE / "ascend_kernels.py").read_text())
    assert_fits_schema(definitions(source.body)[name], library.read_bytes())


def test_the_doubles_of_int8_and_of_formats_have_the_real_schemas():
    [library] = REAL.parent.glob("vllm_ascend/vllm_ascend_C.*.so")
    real = binaries() + library.read_bytes()
    for file in "_int8.py", "_formats.py", "../ascend_int8_kernels.py":
        for name, node in doubled_definitions(file).items():
            if not name.startswith("_"):
                assert_fits_schema(node, real)


def test_the_doubles_of_linear_attention_have_the_real_schemas():
    [library] = REAL.parent.glob("vllm_ascend/vllm_ascend_C.*.so")
    for name, node in doubled_definitions("../ascend_linear_kernels.py").items():
        if not name.startswith("_"):
            assert_fits_schema(node, library.read_bytes())


def test_the_doubles_of_mla_have_the_real_schemas():
    for name, node in doubled_definitions("_mla.py").items():
        if not name.startswith("_"):
            node.name += ".out" * (name == "npu_paged_cache_load")  # it is given its outputs
            assert_fits_schema(node, binaries())


def test_attention_takes_only_half_precision():
    docs = (REAL / "_op_plugin_docs.py").read_text().partition('"npu_fused_infer_attention_score"')
    query = re.search(r"^query: .*", docs[2], re.MULTILINE)[0]
    assert re.findall(r"b?float\d+", query) == ["float16", "bfloat16"]


def test_a_graph_can_update_the_lengths_of_the_attention_that_decode_calls():
    handler = module(REAL / "npu/_npugraph_handlers/ifa_handler.py")["_IFAv1DefaultHandler"]
    updates = ast.literal_eval(definitions(handler.body)["UPDATE_SPECS"].value)
    keys = [key for *_, key in updates["npu_fused_infer_attention_score.default"]]
    assert "actual_seq_lengths_kv" in keys
    graph = module(REAL / "npu/graphs.py")["NPUGraph"]
    assert "self.graph_dispatch_mode = " in ast.unparse(graph)


def test_recovery_calls_the_real_functions_as_they_are_declared():
    npu, distributed = (module(REAL / name / "__init__.py") for name in ("npu", "distributed"))
    assert parameters(npu["stop_device"]) == ["device_id"]
    assert parameters(npu["restart_device"])[0] == "device_id"
    assert "rebuild_link" in parameters(distributed["reinit_process_group"])


def test_the_collectives_have_the_name_that_torch_npu_registers():
    source = (REAL / "_init/registry/distributed.py").read_text()
    assert COLLECTIVES["npu"] in re.findall(r'register_backend\(\s*"(\w+)"', source)


@pytest.mark.parametrize(
    "visible", ["0", "3", "0,2,3", "0,1,2,3", "", "1,0", "1,1", "2,4", "4", "0, 1", "0-3", "0,,1"]
)
def test_a_device_list_is_refused_if_torch_npu_would_drop_part_of_it(visible, monkeypatch):
    real = module(REAL / "npu/__init__.py")
    functions = [real["_parse_visible_devices"], real["_device_count_ascend_hal"]]
    scope = {"_raw_device_count_ascend_hal": lambda: 4}
    exec("import os; from typing import *", scope)
    exec(compile(ast.Module(functions, []), "torch_npu", "exec"), scope)
    monkeypatch.setenv(devices.VISIBLE, visible)
    monkeypatch.setattr(devices, "_nodes", lambda: [None] * 4)

    listed = len(re.findall(r"\d+", visible))
    if listed and scope["_device_count_ascend_hal"]() == listed:
        assert devices.driver_ids(range(listed)) == scope["_parse_visible_devices"]()
    else:
        with pytest.raises(ConfigError):
            devices.driver_ids([0])


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("NPU out of memory. Tried to allocate ", Failure.KIND_OUT_OF_MEMORY),
        ("Malloc pin memory failed, host out of memory", Failure.KIND_OUT_OF_MEMORY),
        ("UCE ERROR", Failure.KIND_DEVICE),
        ("HBM MULTI BIT ECC ERROR", Failure.KIND_DEVICE),
        ("SUSPECT MEM ERROR", Failure.KIND_DEVICE),
        ("HCCS LINK ERROR", Failure.KIND_NETWORK),
        ("UB LINK ERROR", Failure.KIND_NETWORK),
        ("HCCL OP RETRY FAILED", Failure.KIND_NETWORK),
        ("SUSPECT REMOTE ERROR", Failure.KIND_NETWORK),
        (" HCCL function error: ", Failure.KIND_NETWORK),
        ("Watchdog caught collective operation timeout: ", Failure.KIND_NETWORK),
    ],
)
def test_the_error_texts_are_the_librarys(text, kind):
    assert text.encode() in binaries()
    assert failure_kind(RuntimeError(text)) == kind


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("ACL_ERROR_RT_MEMORY_ALLOCATION", Failure.KIND_OUT_OF_MEMORY),
        ("ACL_ERROR_RT_DEVICE_OOM", Failure.KIND_OUT_OF_MEMORY),
        ("ACL_ERROR_RT_NO_DEVICE", Failure.KIND_DEVICE),
        ("ACL_ERROR_RT_AICORE_EXCEPTION", Failure.KIND_DEVICE),
        ("ACL_ERROR_RT_LOST_HEARTBEAT", Failure.KIND_DEVICE),
        ("ACL_ERROR_RT_DEVICE_MEM_ERROR", Failure.KIND_DEVICE),
        ("ACL_ERROR_RT_LINK_ERROR", Failure.KIND_NETWORK),
        ("ACL_ERROR_RT_SUSPECT_REMOTE_ERROR", Failure.KIND_NETWORK),
        ("ACL_ERROR_RT_PARAM_INVALID", Failure.KIND_UNSPECIFIED),
        ("ACL_ERROR_RT_DEVICE_TASK_ABORT", Failure.KIND_UNSPECIFIED),
    ],
)
def test_the_error_codes_are_the_headers(name, kind):
    header = next(REAL.glob("include/**/rt_error_codes.h")).read_text()
    code = re.search(rf"\b{name}\s+=?\s*(\d+)", header)[1]
    assert '", error code is "' in next(REAL.glob("include/**/NPUException.h")).read_text()
    assert ascend.failure_kind(RuntimeError(f"f, error code is {code}")) == kind


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators.add(func)
        return func(*args, **kwargs or {})


@pytest.mark.usefixtures("double")
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_npu_has_every_operator_of_the_torch_backend_the_sampler_and_the_blocks(
    tmp_path, family
):
    """torch_npu would run a missing one on the host, with a copy each way."""
    spec = checked(tiny_checkpoint(tmp_path, family), backend="torch", backend_options="").spec
    backend, _ = start(spec, Placement(0, 1, 0, 1, 0))
    options = {"temperature": 1, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "logprobs": 2}
    sequences = [sequence(1, range(20), [0, 1], repetition_penalty=2, **options)]
    sequences.append(sequence(2, [1, 2], [2]))
    vllm_blocks = KvBlocks([[torch.zeros(3, 128, 2, 32)] * 2], 2)
    with Recorder() as recorder:
        generate(backend, sequences, 3, chunk=8)
        backend.write_blocks([3], backend.read_blocks([0]))
        vllm_blocks.write([1], vllm_blocks.read([0]))

    listing = yaml.safe_load((REAL / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text())
    entries = [*listing["supported"], *listing["autograd"]]
    native = {(e if isinstance(e, str) else e["func"]).partition("(")[0] for e in entries}

    def runs_on_the_npu(operator):
        name, has = operator.name().removeprefix("aten::"), operator.has_kernel_for_dispatch_key
        return (
            name in native
            or has(DispatchKey.CompositeImplicitAutograd)
            or has(DispatchKey.CompositeExplicitAutograd)
            or (has(DispatchKey.CompositeExplicitAutogradNonFunctional) and f"{name}.out" in native)
        )

    assert not runs_on_the_npu(torch.ops.aten.special_airy_ai.default)
    assert torch.ops.aten.topk.default in recorder.operators
    assert not [each.name() for each in recorder.operators if not runs_on_the_npu(each)]
