"""stepring's backends on `npu`: vllm-ascend's platform, worker, runner and attention are real.

`make test-ascend` also runs the conformance suite on them. These tests look inside the worker.
"""

import json
import random

import pytest
import torch

from stepring.v1.executor_pb2 import Step
from tests.conformance.rounding import rounded_reference
from tests.integration.ascend.emulated import BLOCK, checked, generate, sequence, start
from workers.distributed.groups import COLLECTIVES
from workers.engine.swap import BlockMover
from workers.placement import Placement
from workers.sequence import Row

pytestmark = pytest.mark.usefixtures("double")


def prompt(length):
    return random.Random(length).choices(range(512), k=length)


@pytest.fixture(scope="module")
def reference(double, tiny_llama):
    return rounded_reference(tiny_llama, "float16")


@pytest.fixture(scope="module")
def started(double, tiny_llama, tmp_path_factory):
    rendezvous = f"file://{tmp_path_factory.mktemp('mesh')}/rendezvous"
    spec = checked(tiny_llama, block_size=16, rendezvous=rendezvous).spec
    return start(spec, Placement(0, 1, 0, 1, device_id=2))


@pytest.fixture
def backend(started):
    return started[0]


def test_the_platform_picks_the_npu_worker_on_the_given_device(backend):
    from vllm_ascend.worker.model_runner_v1 import NPUModelRunner
    from vllm_ascend.worker.worker import NPUWorker

    worker = backend._worker.wrapper.worker
    assert type(worker) is NPUWorker
    assert type(worker.model_runner) is NPUModelRunner
    assert worker.device == torch.device("npu", 2)
    assert torch.distributed.get_backend() == COLLECTIVES["npu"]


def test_vllm_ascend_is_told_not_to_bind_cores(backend):
    from vllm_ascend.ascend_config import get_ascend_config

    assert get_ascend_config().enable_cpu_binding is False


def test_the_block_size_is_the_one_that_the_platform_forces(started, tiny_llama):
    from vllm.engine.arg_utils import EngineArgs

    from workers.backends.vllm import options

    findings = checked(tiny_llama, block_size=16)
    args = options.engine_args(findings.spec) | {"block_size": 16}
    forced = EngineArgs(**args).create_engine_config().cache_config.block_size
    assert started[1].block_size == forced == BLOCK
    assert f"blocks of {BLOCK} tokens" in findings.notes[0]


def test_blocks_hold_the_reference_kv_in_the_layout_that_is_reported(started, tiny_llama):
    from transformers import AutoModelForCausalLM

    backend, kv = started
    layout, tokens = kv.layout, prompt(2 * BLOCK)
    generate(backend, [sequence(1, tokens, [5, 3])], 1)
    assert layout.axes == ["kv", "token", "head", "dim"]
    data = backend.read_blocks([5, 3])
    assert data.shape == (2, layout.block_bytes)
    shape = (2, layout.layers, 2, BLOCK, layout.kv_heads, layout.head_dim)
    found = data.view(getattr(torch, layout.dtype)).view(shape).permute(1, 2, 4, 0, 3, 5)

    cache = AutoModelForCausalLM.from_pretrained(tiny_llama)(torch.tensor([tokens])).past_key_values
    expected = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
    torch.testing.assert_close(found.flatten(3, 4).float(), expected, atol=0.05, rtol=0)


def test_a_dummy_pass_changes_no_block_and_no_sequence(backend, reference):
    running = sequence(1, prompt(30), [0])
    backend.run([Row(running, 20)])
    running.computed = 20
    before = backend.read_blocks(list(range(12)))
    backend.forward_dummy()
    assert torch.equal(backend.read_blocks(list(range(12))), before)
    reference.assert_greedy(prompt(30), *generate(backend, [running], 4))


def test_options_reach_vllm_ascend(backend, tiny_llama):
    """The double cannot capture vLLM's graphs, so this stops at the config."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm_ascend.ascend_config import AscendConfig

    from workers.backends.vllm import options

    chosen = {
        "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"},
        "additional_config": {"enable_cpu_binding": True},
    }
    spec = checked(tiny_llama, dtype="", backend_options=json.dumps(chosen)).spec
    config = EngineArgs(**options.engine_args(spec)).create_engine_config()
    assert config.model_config.dtype == torch.bfloat16
    assert config.compilation_config.cudagraph_mode.name == "FULL_DECODE_ONLY"
    assert AscendConfig(config).enable_cpu_binding is True


def test_the_torch_backend(tiny_llama, reference):
    spec = checked(tiny_llama, backend="torch", backend_options="", block_size=BLOCK).spec
    backend, kv = start(spec, Placement(0, 1, 0, 1, device_id=1))
    assert torch.npu.current_device() == 1
    (output,) = generate(backend, [sequence(1, prompt(130), [8, 2])], 8)
    reference.assert_greedy(prompt(130), output)
    kv.host_blocks = 3
    out, back = {"sources": [8], "targets": [1]}, {"sources": [1], "targets": [3]}
    BlockMover(backend, kv).move(Step(swap_out=out, swap_in=back))
    assert torch.equal(backend.read_blocks([3]), backend.read_blocks([8]))
