"""Every layout gives transformers' log-probabilities, and really divides the work."""

import re

import pytest
import torch

from tests.checkpoints import tiny_checkpoint
from tests.reference import TOLERANCE, Reference
from tests.workers.backends.torch import jobs
from tests.workers.backends.torch.mesh import layout_spec, run_mesh

# Nothing here divides evenly. The heads are SmolLM2's.
ODD = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8, "vocab_size": 509}
ODD |= {"hidden_size": 72, "intermediate_size": 101}
BIASED = ODD | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
WINDOW = ODD | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
FIVE = {"num_local_experts": 5, "intermediate_size": 101}
MIXED = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}

LAYOUTS = [
    ("llama", BIASED, {"tp": 2}),
    ("qwen2", ODD, {"tp": 3}),
    ("qwen3", ODD, {"tp": 4}),
    ("mistral", WINDOW, {"tp": 9}),
    ("llama", BIASED, {"cp": 2}),
    ("mistral", WINDOW, {"cp": 3}),
    ("mistral", {"sliding_window": 1}, {"cp": 2}),
    ("qwen3", ODD, {"tp": 2, "sp": 2}),
    ("mistral", WINDOW, {"tp": 4, "sp": 4}),
    ("qwen2", ODD, {"tp": 2, "cp": 2}),
    ("mistral", WINDOW | {"sliding_window": 4}, {"tp": 2, "sp": 2, "cp": 3}),
    ("granitemoe", FIVE, {"tp": 2, "ep": 2}),
    ("granitemoe", FIVE, {"tp": 2, "etp": 2}),
    ("mixtral", FIVE, {"tp": 4, "ep": 2, "etp": 2}),
    ("qwen3_moe", MIXED, {"cp": 3, "ep": 3}),
    ("qwen3_moe", {"norm_topk_prob": False}, {"dp": 2, "etp": 2}),
    ("mixtral", FIVE, {"dp": 3, "tp": 2, "ep": 2, "etp": 3}),
    ("granitemoe", FIVE, {"dp": 2, "cp": 2, "tp": 2, "sp": 2, "ep": 4, "etp": 2}),
]


def named(value):
    if isinstance(value, str):
        return value
    return ",".join(f"{k}{v}" for k, v in value.items()) if len(next(iter(value))) < 4 else ""


def assert_served(spec, ranks, tolerance=TOLERANCE):
    reference, size = Reference(spec.model_dir), spec.tp * spec.cp
    for first in range(0, len(ranks), size):
        outputs, _ = ranks[first]
        for token_ids, logprobs in outputs:
            expected = reference.logits(token_ids[:-1])[-4:].log_softmax(dim=1)
            torch.testing.assert_close(torch.tensor(logprobs), expected, atol=tolerance, rtol=0)
        for others, _ in ranks[first + 1 : first + size]:
            assert [tokens for tokens, _ in others] == [tokens for tokens, _ in outputs]


@pytest.mark.parametrize(("family", "config", "sizes"), LAYOUTS, ids=named)
def test_layout(tmp_path, family, config, sizes):
    spec = layout_spec(tiny_checkpoint(tmp_path, family, **config), **sizes)
    ranks = run_mesh(jobs.serve, spec)
    assert_served(spec, ranks)
    assert (ranks[-1][1] > 0) == (spec.dp > 1), "a DP group with less work runs dummy passes"


@pytest.mark.parametrize("window", [None, 50])
def test_pools_with_chunks_longer_than_a_tile(tmp_path, window):
    spec = layout_spec(tiny_checkpoint(tmp_path, "mistral", sliding_window=window), cp=3)
    assert_served(spec, run_mesh(jobs.serve, spec, (3, 290, 500), 2**31))


def test_half_precision(tmp_path):
    folder = tiny_checkpoint(
        tmp_path, "mixtral", num_experts_per_tok=4
    )  # so no near-tie in routing
    spec = layout_spec(folder, tp=2, cp=2, ep=2, etp=2)
    spec.dtype = "bfloat16"
    assert_served(spec, run_mesh(jobs.serve, spec), tolerance=0.5)


def test_one_rank_decides_tokens_and_routes(tmp_path):
    spec = layout_spec(tiny_checkpoint(tmp_path, "mixtral"), tp=2, ep=2)
    assert_served(spec, run_mesh(jobs.serve_with_a_rank_astray, spec))


def test_a_loaded_model_goes_on_over_rebuilt_groups(tmp_path):
    spec = layout_spec(tiny_checkpoint(tmp_path, "mixtral"), tp=2, cp=2, ep=2, etp=2)
    first, *others = run_mesh(jobs.serve_across_a_rebuild, spec)
    assert others == [first] * 3
    Reference(tmp_path).assert_greedy(first[:20], first[20:])


def work(folder, **sizes):
    return run_mesh(jobs.count_work, layout_spec(folder, **sizes), 96)


@pytest.fixture(scope="module")
def one_kv_head(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("llama"), "llama", num_key_value_heads=1)
    return folder, work(folder)[0]


def test_tp_divides_the_weights_and_replicates_a_lone_kv_head(one_kv_head):
    folder, alone = one_kv_head
    for rank in work(folder, tp=2):
        assert 0.5 < rank["read"] / alone["read"] < 0.53
        assert 1 <= rank["budgeted"] / rank["read"] < 1.03
        assert (rank["kv bytes"], rank["blocks"]) == (alone["kv bytes"], alone["blocks"])


@pytest.mark.parametrize(
    "sizes", [{"cp": 2}, {"tp": 2, "sp": 2}, {"tp": 2, "sp": 2, "cp": 2}], ids=named
)
def test_pools_divide_the_kv_and_the_attended_tokens(one_kv_head, sizes):
    folder, alone = one_kv_head
    ranks = work(folder, **sizes)
    for rank in ranks:
        assert rank["kv bytes"] * len(ranks) == alone["kv bytes"]
        assert rank["keys"] * len(ranks) == alone["keys"] == 2 * 96
        assert rank["blocks"] == alone["blocks"] * len(ranks)
        # Less the head's one row.
        assert (rank["projected"] - 1) * sizes.get("cp", 1) == alone["projected"] - 1


def test_the_block_size_is_rounded_up_to_the_pools(one_kv_head):
    assert [rank["block size"] for rank in work(one_kv_head[0], cp=3)] == [18] * 3


def test_kv_blocks_that_do_not_fit_are_counted_as_the_flag_counts_them(tiny_llama):
    spec = layout_spec(tiny_llama, cp=2)
    spec.kv_blocks = 2**31
    for message in run_mesh(jobs.refusal, spec):
        fitting = int(re.search(r"lower --kv-blocks to (\d+)", message)[1])
        number, unit = re.search(r"gives this worker ([\d.]+) (.)iB", message).groups()
        allowed, whole_block = float(number) * {"M": 2**20, "G": 2**30}[unit], 16 * 2 * 512
        assert 0.5 < fitting * whole_block / allowed < 1.01


def test_a_rank_reads_only_its_experts_shards(tmp_path):
    folder = tiny_checkpoint(tmp_path, "mixtral", **FIVE)
    row = 2 * 3 * 128 * 4  # layers x matrices x hidden size x bytes
    ranks = work(folder, tp=4, ep=2, etp=2)
    assert [rank["read of experts"] / row for rank in ranks] == [3 * 51, 3 * 50, 2 * 51, 2 * 50]
    assert all(1 <= rank["budgeted"] / rank["read"] < 1.03 for rank in ranks)
