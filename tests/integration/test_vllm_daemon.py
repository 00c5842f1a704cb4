"""The vllm backend behind a daemon, in each layout that vLLM's CPU build can run."""

import os
import signal

import pytest
import torch
import transformers

from stepring import StepringError
from tests.checkpoints import tiny_checkpoint
from tests.daemon import EXEC, run_daemon, run_nodes
from tests.executor.transfer.support import assert_same_tokens, run_all
from tests.integration.vllm_support import assert_closed, assert_serves, prompt
from tests.reference import Reference
from workers.platform.memory import available_host_bytes

VLLM = {"backend": "vllm", "device": "cpu"}


def test_tp_2_shares_heads_and_memory_and_outlives_a_worker(tiny_llama):
    fraction = 2**30 / available_host_bytes()
    with run_daemon(tiny_llama, command=EXEC, tp=2, memory_fraction=fraction, **VLLM) as daemon:
        kv = daemon.client.info().kv
        assert (kv.block_size, kv.layout.kv_heads) == (128, 1)
        assert 2 * kv.device_blocks * kv.layout.block_bytes < 1.5 * 2**30
        assert not daemon.logged("each worker will import the backend by itself")
        assert_serves(daemon, Reference(tiny_llama))
        assert_closed(daemon)

        os.kill(daemon.worker_pids[1], signal.SIGKILL)
        daemon.wait_recovered()
        assert_serves(daemon, Reference(tiny_llama))


def test_dp_2_runs_two_worlds_and_both_get_vllms_options(tiny_llama, tmp_path):
    options = {"hf_overrides": {"rms_norm_eps": 0.5}}
    reference = Reference(tiny_checkpoint(tmp_path, "llama", rms_norm_eps=0.5))
    assert reference.greedy(prompt(45), 6) != Reference(tiny_llama).greedy(prompt(45), 6)
    with run_daemon(tiny_llama, dp=2, kv_gib=2**-10, backend_options=options, **VLLM) as daemon:
        kv = daemon.client.info().kv
        assert kv.device_blocks * kv.layout.block_bytes == 2**20
        assert_serves(daemon, reference, dp=2)
        assert_closed(daemon)


def test_heads_and_each_expert_are_split_over_two_nodes(tmp_path):
    model = tiny_checkpoint(tmp_path, "mixtral")
    with run_nodes(model, tp=2, etp=2, kv_blocks=4, overlap=True, **VLLM) as (master, _):
        assert_serves(master, Reference(model))
        assert_closed(master)


def test_kv_moves_from_vllm_to_vllm_and_its_packed_blocks_to_no_one_else(tiny_llama):
    vllm = VLLM | {"overlap": True}
    sides = vllm | {"role": "prefill"}, vllm | {"role": "decode"}, {"role": "decode"}
    with run_all(tiny_llama, *sides) as (prefill, decode, plain):
        assert_same_tokens(prefill, decode, Reference(tiny_llama))
        plain.client.link(prefill.address)
        with pytest.raises(StepringError, match=r"opaque.*packing is vLLM 0\.23"):
            plain.client.wait_linked(prefill.address, 60)


@pytest.fixture
def gemma(tmp_path):
    config = transformers.Gemma3TextConfig(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=512,
        sliding_window=16,
        layer_types=["sliding_attention", "full_attention"],
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForCausalLM(config)
    # With tied embeddings, a norm of one sign would make every token predict itself.
    model.model.norm.weight.data.normal_(-1, 1)
    model.save_pretrained(tmp_path)
    return tmp_path


def test_sliding_and_full_layers_share_one_table(gemma):
    reference = Reference(gemma)
    assert len(set(reference.greedy(prompt(45), 7))) > 3
    # Fewer blocks than the longest sequence needs, which vLLM's own engine would refuse.
    with run_daemon(gemma, kv_blocks=3, block_size=50, **VLLM) as daemon:
        kv = daemon.client.info().kv
        assert (kv.block_size, kv.device_blocks) == (64, 3)
        assert_serves(daemon, reference)
