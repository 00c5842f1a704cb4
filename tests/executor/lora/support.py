"""Adapters that the real peft library makes, and what it computes with them."""

import copy
import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from stepring.v1 import executor_pb2 as pb
from stepring.v1.lora_pb2 import LORA_OUTCOME_DONE
from tests.checkpoints import tiny_checkpoint
from tests.daemon import prefill, tokens_by_row
from tests.reference import Reference

SMALL = {"kv_blocks": 24, "block_size": 32, "max_model_len": 256, "max_lora_rank": 16}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
# Together they use every option that changes what an adapter computes.
KINDS = {
    "wide": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "lora_dropout": 0.3},
    "uneven": {
        "r": 4,
        "lora_alpha": 3,
        "use_rslora": True,
        "target_modules": r".*\.(q|v|o|up|down)_proj",
        "exclude_modules": ["0.mlp.up_proj"],
        "rank_pattern": {"v_proj": 16, r"layers\.1\..*down_proj": 1},
        "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 9},
    },
    "late": {
        "r": 3,
        "lora_alpha": 9,
        "target_modules": ["k_proj", "gate_proj"],
        "layers_to_transform": [1],
        "layers_pattern": "layers",
    },
}


@dataclass
class Made:
    folder: Path
    reference: Reference


def uneven_checkpoint(folder):
    """With biases, and with heads and an MLP that two ranks cannot share evenly."""
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 101}
    return tiny_checkpoint(folder, "qwen2", hidden_size=96, **sizes)


def make_adapter(base, folder, seed=0, **options):
    """`base` is a Reference. Training is stood in for by a random B."""
    from peft import LoraConfig, PeftModel, get_peft_model

    torch.manual_seed(seed)
    model = get_peft_model(copy.deepcopy(base.model), LoraConfig(task_type="CAUSAL_LM", **options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.15)
    model.save_pretrained(folder)
    reference = copy.copy(base)
    reference.model = PeftModel.from_pretrained(copy.deepcopy(base.model), folder).eval()
    return Made(folder, reference)


def variant(source, folder, **changes):
    """A copy, with these options changed."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def load(daemon, name, folder):
    result = daemon.client.load_lora(name, folder)
    assert result.outcome == LORA_OUTCOME_DONE, result.message
    return result.adapter


def unload_all(daemon):
    for adapter in daemon.client.list_loras().adapters:
        assert daemon.client.unload_lora(adapter.name, force=True).outcome == LORA_OUTCOME_DONE


def new_sequence(id, name, length=9, digest=""):
    """It has block `id`, and room in that for 32 tokens."""
    adapter = pb.Adapter(name=name, digest=digest)
    token_ids = random.Random(id).choices(range(512), k=length)
    sampling = pb.Sampling(logprobs=0)
    return pb.NewSequence(
        id=id, token_ids=token_ids, block_ids=[id], adapter=adapter, sampling=sampling
    )


def assert_mixed_batch(daemon, references, dp_group=0, tolerance=1e-3):
    """Each adapter twice, interleaved, and then the last alone. The name "" is the base model."""
    names = [*references] * 2
    sequences = [new_sequence(id, name, 1 + 5 * id % 17) for id, name in enumerate(names)]
    with daemon.client.open(dp_group=dp_group) as stream:
        together = stream.run(prefill(*sequences, iterations=6))
        assert not together.refused
        alone = stream.run(pb.Step(sequence_ids=[sequences[-1].id], iterations=3))
    outputs = tokens_by_row(together)
    outputs[-1] += alone.token_ids
    for name, sequence, output in zip(names, sequences, outputs, strict=True):
        prompt = list(sequence.token_ids)
        assert len(output) >= 6
        references[name].assert_greedy(prompt, output)
        # A slightly wrong scale would leave most tokens as they are.
        entries = [*together.logprobs, *alone.logprobs]
        got = torch.tensor([each.logprob for each in entries if each.sequence_id == sequence.id])
        assert (got - _logprobs(references[name], prompt, output)).abs().max() < tolerance
        if name and "" in references:
            assert (got - _logprobs(references[""], prompt, output)).abs().max() > 2 * tolerance


def _logprobs(reference, prompt, output):
    scores = reference.logits([*prompt, *output][:-1])[len(prompt) - 1 :].log_softmax(dim=1)
    return scores[range(len(output)), output]
