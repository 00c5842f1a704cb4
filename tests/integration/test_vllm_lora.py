"""LoRA on the vllm backend, against the weights that peft merges."""

import os
import shutil
import signal

import pytest

from stepring.v1 import executor_pb2 as pb
from stepring.v1 import lora_pb2
from tests.checkpoints import tiny_checkpoint
from tests.daemon import prefill, run_daemon
from tests.executor.lora.merged import make_elsewhere
from tests.executor.lora.support import assert_mixed_batch, load, new_sequence
from tests.reference import Reference

VLLM = {"backend": "vllm", "device": "cpu", "kv_blocks": 12, "max_step_tokens": 128}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """At tp 2, both ranks have its one KV head."""
    return tiny_checkpoint(tmp_path_factory.mktemp("qwen2"), "qwen2", num_key_value_heads=1)


@pytest.fixture(scope="module")
def made(model, tmp_path_factory):
    return make_elsewhere(model, tmp_path_factory.mktemp("adapters"))


@pytest.mark.parametrize("tp", [1, 2])
def test_adapters_in_every_slot_share_a_batch_with_the_base_model(model, made, tp, tmp_path):
    references = {"": Reference(model)} | {name: each.reference for name, each in made.items()}
    settings = {"tp": tp, "overlap": tp > 1, "max_loras": 3, "max_lora_rank": 20}
    folders = {name: str(shutil.copytree(x.folder, tmp_path / name)) for name, x in made.items()}
    if tp == 2:
        settings["lora_modules"], folders = folders, {}
    with run_daemon(model, **settings, **VLLM) as daemon:
        for name, folder in folders.items():
            load(daemon, name, folder)
        assert_mixed_batch(daemon, references)

        if tp == 2:
            os.kill(daemon.worker_pids[1], signal.SIGKILL)
            daemon.wait_recovered()
            assert_mixed_batch(daemon, references)

        # A probe is a dummy batch, after which vLLM alone would read the folder again.
        shutil.copytree(made["late"].folder, tmp_path / "wide", dirs_exist_ok=True)
        daemon.client.probe()
        assert_mixed_batch(daemon, references)

        with daemon.client.open() as stream:
            stream.run(prefill(new_sequence(0, "wide"), new_sequence(1, "late")))
            assert daemon.client.unload_lora("wide").outcome == lora_pb2.LORA_OUTCOME_IN_USE
            daemon.client.unload_lora("wide", force=True)
            load(daemon, "wide", tmp_path / "wide")
            result = stream.run(pb.Step(sequence_ids=[0, 1]))
            assert (result.token_counts, result.refused[0].field) == ([0, 1], "adapter")
        assert_mixed_batch(daemon, references | {"wide": made["late"].reference})


def test_without_max_loras_it_says_how_to_get_slots(model, made):
    with run_daemon(model, **VLLM) as daemon:
        result = daemon.client.load_lora("a", made["wide"].folder)
        assert result.outcome == lora_pb2.LORA_OUTCOME_DISABLED
        assert "--max-loras" in result.message


def test_a_declared_adapter_on_the_attention_of_a_model_with_experts(tmp_path):
    model = tiny_checkpoint(tmp_path / "model", "mixtral")
    wide = make_elsewhere(model, tmp_path)["wide"]
    with run_daemon(model, lora_modules=f"a={wide.folder}", **VLLM) as daemon:
        assert_mixed_batch(daemon, {"": Reference(model), "a": wide.reference})
