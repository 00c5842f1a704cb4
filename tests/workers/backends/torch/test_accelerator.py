"""The accelerator path, on the doubled GPU of tests/queued."""

import random

import pytest
import torch

from stepring.v1.executor_pb2 import Limits, Thinking
from tests.checkpoints import tiny_checkpoint
from tests.conformance.rounding import rounded_reference
from tests.queued.gpu import CUDA, Graph, doubled_gpu, flash_attention
from tests.workers.backends.torch import driver, jobs
from tests.workers.backends.torch.driver import generate, sequence, step
from tests.workers.backends.torch.mesh import layout_spec, run_mesh
from tests.workers.sampling.support import out_of_budget
from workers.backends.torch.graphs import GRAPH_BYTES
from workers.lora.files import LoraMatrices
from workers.platform.graphs import PASSES_BEFORE_CAPTURE
from workers.sequence import Adapter, Row

BLOCKS = 8
LIMITS = Limits(max_step_tokens=512, max_step_sequences=4)


@pytest.fixture
def gpu():
    with doubled_gpu() as gpu:
        yield gpu


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=5)


def start(folder, **settings):
    """With NaN in every block."""
    defaults = {"device": "cuda", "dtype": "float16", "limits": LIMITS}
    backend = driver.start(folder, BLOCKS, **defaults | settings)
    backend.write_blocks(range(BLOCKS), backend.read_blocks(range(BLOCKS)).fill_(255))
    return backend


def prompts(*lengths, **sampling):
    return [
        sequence(random.Random(id).choices(range(512), k=length), [7 - id, id], id, **sampling)
        for id, length in enumerate(lengths)
    ]


def serve(backend, lengths=(3, 254, 20)):
    """The batch shrinks, and one sequence decodes into its second block."""
    sequences = prompts(*lengths)
    for count in range(len(sequences), 0, -1):
        generate(backend, sequences[-count:], 2)
    return sequences


def assert_greedy(folder, sequences, dtype="float16"):
    reference = rounded_reference(folder, dtype)
    for s in sequences:
        reference.assert_greedy(s.token_ids[: s.prompt_length], s.token_ids[s.prompt_length :])


def events_of_a_pass(gpu, backend, sequences):
    gpu.events.clear()
    step(backend, [Row(s, len(s.token_ids) - s.computed) for s in sequences])
    return list(gpu.events)


@pytest.mark.parametrize(
    ("family", "config"),
    # With every expert chosen, rounding cannot change the routing.
    [("qwen3", {}), ("mistral", {"sliding_window": 5}), ("mixtral", {"num_experts_per_tok": 4})],
)
def test_replays_give_transformers_tokens(tmp_path, capsys, family, config):
    with doubled_gpu() as gpu:
        backend = start(tiny_checkpoint(tmp_path, family, **config))
        gpu.events.clear()
        sequences = serve(backend)
    assert "decode uses FlashAttention, and graphs up to 4 rows" in capsys.readouterr().out
    assert (gpu.events.count("replay"), gpu.events.count("paged")) == (5, 0)
    assert_greedy(tmp_path, sequences)


def test_experts_give_transformers_tokens_for_few_tokens_and_for_many(tmp_path):
    with doubled_gpu():
        sequences = serve(
            start(tiny_checkpoint(tmp_path, "qwen3_moe"), dtype="float32", block_size=256)
        )
    assert_greedy(tmp_path, sequences, "float32")


def test_padding_and_warm_up_change_no_other_block(gpu, mistral):
    backend, sequences = start(mistral), prompts(3, 4, 5)
    generate(backend, sequences, 3)
    assert backend.read_blocks(range(5)).eq(255).all()
    before = backend.read_blocks(range(BLOCKS))
    backend.allocate(BLOCKS)
    assert torch.equal(backend.read_blocks(range(BLOCKS)), before)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("mixtral", {}), ("llama", {"dtype": "float32", "block_size": 32})],
)
def test_a_pass_waits_for_the_device_only_at_its_end(gpu, tmp_path, family, settings):
    backend = start(tiny_checkpoint(tmp_path, family), **settings)
    options = {"temperature": 1, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "logprobs": 2}
    sequences = prompts(20, 3, 9, frequency_penalty=1, **options)
    sequences[1].sampling.Clear()
    thinking = Thinking(start_token_id=1, stop_token_id=2, early_stop_token_ids=[7, 2])
    sequences[2].token_ids[-1] = 1
    sequences[2].constraints = out_of_budget(thinking, len(sequences[2].token_ids))
    for _ in ("prefill", "decode"):
        events = events_of_a_pass(gpu, backend, sequences)
        assert events.index("wait") == len(events) - 1
    assert sequences[2].token_ids[-2:] == [7, 2]


def test_an_adapter_is_applied_without_a_graph_and_without_waiting(gpu, tiny_llama):
    backend = start(tiny_llama)
    plain, adapted = sequences = [sequence(range(9), [id], id, logprobs=0) for id in range(2)]
    generate(backend, sequences, 1)
    halves = torch.ones(2, 128, device=CUDA).half(), torch.ones(128, 2, device=CUDA).half()
    adapted.adapter = Adapter("a", "", {"model.layers.1.self_attn.o_proj": LoraMatrices(*halves)})
    gpu.events.clear()
    logprobs = step(backend, [Row(plain, 1), Row(adapted, 1)]).logprobs
    assert logprobs[0].logprob != logprobs[1].logprob
    assert (gpu.events.count("replay"), gpu.events.count("paged")) == (0, 2)
    assert gpu.events.index("wait") == len(gpu.events) - 1


def test_enforce_eager_leaves_the_kernel_and_no_graph(mistral):
    with doubled_gpu() as gpu:
        sequences = serve(start(mistral, backend_options='{"enforce_eager": true}'))
    assert "paged" in gpu.events
    assert not gpu.graphs
    assert_greedy(mistral, sequences)


def test_kv_leaves_room_for_the_graphs(gpu, mistral):
    with_graphs, without = (
        driver.unloaded(mistral, device="cuda", dtype="float16", backend_options=options).load()
        for options in ("", '{"enforce_eager": true}')
    )
    room = (without.device_blocks - with_graphs.device_blocks) * without.layout.block_bytes
    assert room >= 5 * GRAPH_BYTES


def test_graphs_go_with_the_cache_and_the_collectives(gpu, mistral):
    def allocate_and_capture():
        backend.allocate(BLOCKS + 1)
        for _ in range(PASSES_BEFORE_CAPTURE + 3):
            backend.forward_dummy()

    backend = start(mistral)
    first = set(gpu.graphs)
    allocate_and_capture()
    assert len(gpu.graphs) == len(first) == 3
    assert first.isdisjoint(gpu.graphs)
    backend.leave()
    assert not gpu.graphs
    backend.rejoin()
    allocate_and_capture()
    assert events_of_a_pass(gpu, backend, prompts(1)).count("replay") == 1


def absent(*args, **options):
    raise RuntimeError("USE_FLASH_ATTENTION was not enabled\nfor build.")


def wide_window(*args, window_size_left, **options):
    left = window_size_left + (window_size_left >= 0)
    return flash_attention(*args, window_size_left=left, **options)


def reading_on(*args, seqused_k, **options):
    return flash_attention(*args, seqused_k=seqused_k + 1, **options)


@pytest.mark.parametrize(
    ("kernel", "settings", "reason"),
    [
        (absent, {}, "was not enabled for build"),
        (wide_window, {}, "it differs from plain attention"),
        (reading_on, {}, "it differs from plain attention"),
        (flash_attention, {"block_size": 16}, "it needs a --block-size that is a multiple of 256"),
    ],
)
def test_a_kernel_that_fails_its_trial_is_not_used(mistral, capsys, kernel, settings, reason):
    with doubled_gpu(kernel) as gpu:
        backend = start(mistral, **settings)
        gpu.events.clear()
        sequences = serve(backend, lengths=(3, 20))
    [warning] = (line for line in capsys.readouterr().out.splitlines() if "decode" in line)
    assert warning.startswith("warning: decode runs without FlashAttention")
    assert reason in warning
    assert not {"paged", "replay"} & set(gpu.events)
    assert_greedy(mistral, sequences)


def test_graphs_that_fail_their_trial_are_not_used(mistral, capsys, monkeypatch):
    monkeypatch.setattr(Graph, "replay", lambda self: None)
    with doubled_gpu() as gpu:
        sequences = serve(start(mistral), lengths=(3, 20))
    assert "but no graphs: a replay differs" in capsys.readouterr().out
    assert not gpu.graphs
    assert_greedy(mistral, sequences)


@pytest.mark.parametrize(("kind", "replays"), [("tp", 3), ("cp", 0)])
def test_ranks_wait_once_a_pass_and_replay_together_or_not_at_all(tiny_llama, kind, replays):
    first, second = run_mesh(jobs.serve_on_gpus, layout_spec(tiny_llama, **{kind: 2}))
    assert first == second
    assert [counts for _, counts in first] == [(replays, 4), (0, 4)]
    for outputs, _ in first:
        assert_greedy(tiny_llama, [sequence(each, prompt_length=len(each) - 4) for each in outputs])
