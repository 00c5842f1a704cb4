"""Drives vLLM's engine in this process, on tiny checkpoints."""

import copy
import json
import random

import pytest
import torch
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from stepring import Sampling
from stepring.v1 import executor_pb2 as pb
from tests.daemon import prefill
from tests.integration.vllm_plugin_support import core_of

BLOCK, BLOCKS, STEP_TOKENS, STEP_SEQUENCES = 8, 24, 48, 6
TINY = {
    "backend": "torch",
    "device": "cpu",
    "block_size": BLOCK,
    "kv_blocks": BLOCKS,
    "max_step_tokens": STEP_TOKENS,
    "max_step_sequences": STEP_SEQUENCES,
}


def prompt(length, seed=0):
    return random.Random(seed).choices(range(512), k=length)


def greedy(count, **options):
    return SamplingParams(temperature=0, max_tokens=count, **options)


def generate(llm, prompts, params, **options):
    inputs = [{"prompt_token_ids": each} for each in prompts]
    return llm.generate(inputs, params, use_tqdm=False, **options)


def tokens(llm, prompts, params, **options):
    return [list(each.outputs[0].token_ids) for each in generate(llm, prompts, params, **options)]


def steps(sent):
    return [message for message, _ in sent if isinstance(message, pb.Step)]


def added(sent):
    return [new for step in steps(sent) for new in step.new_sequences]


def live_sequences(sent):
    cleanups = [message for message, _ in sent if isinstance(message, pb.Cleanup)]
    return {new.id for new in added(sent)}.difference(*(each.sequence_ids for each in cleanups))


def start_request(llm, name, token_ids, params, **options):
    params.output_kind = RequestOutputKind.FINAL_ONLY
    return llm.llm_engine.add_request(name, {"prompt_token_ids": token_ids}, params, **options)


def finish_all(llm):
    """Returns the tokens of each request, once vLLM has sent its last cleanup."""
    return {name: list(each.outputs[0].token_ids) for name, each in finish(llm).items()}


def without_vllm(daemon, token_ids, count, **sampling):
    new = pb.NewSequence(id=1, token_ids=token_ids, block_ids=range(BLOCKS))
    new.sampling.CopyFrom(Sampling(**sampling))
    with daemon.client.open() as stream:
        return list(stream.run(prefill(new, iterations=count)).token_ids)


def run_steps(llm, count):
    for _ in range(count):
        assert not llm.llm_engine.step(), "a request has ended too early"


def finish(llm):
    """The last output of each request, by its name."""
    finished = {}
    while llm.llm_engine.has_unfinished_requests() or core_of(llm).scheduler.has_requests():
        finished |= {each.request_id: each for each in llm.llm_engine.step()}
    return finished


def make_adapter(base, folder, seed, scale=0.15):
    """Writes one as peft would, and gives a Reference that has it merged in."""
    merged, generator = copy.deepcopy(base), torch.Generator().manual_seed(seed)
    tensors = {}
    for name, module in merged.model.named_modules():
        if name.endswith("v_proj"):
            a = torch.randn(2, module.in_features, generator=generator) * scale
            b = torch.randn(module.out_features, 2, generator=generator) * scale
            module.weight.data += b @ a
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def assert_logprobs(reference, token_ids, entries, count):
    """`entries` are vLLM's, for the last of the tokens."""
    rows = reference.logits(token_ids)[:-1].log_softmax(1)[len(token_ids) - 1 - len(entries) :]
    for token, got, scores in zip(token_ids[-len(entries) :], entries, rows, strict=True):
        assert set(got) == {token, *scores.topk(count).indices.tolist()}
        for id_, entry in got.items():
            assert entry.logprob == pytest.approx(float(scores[id_]), abs=1e-3)
            best, worst = ((scores > scores[id_] + gap).sum() for gap in (1e-3, -1e-3))
            assert best < entry.rank <= worst
