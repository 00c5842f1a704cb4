"""What a sampler keeps between draws, what it asks of a device, and how it chooses its kernel."""

import random
import sys
from collections import UserList

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.queued.gpu import CUDA, doubled_gpu
from tests.workers.sampling.support import CPU, batch, broken, released, sample, sequence
from workers.sampling import Sampler, c_kernel, penalties, reference
from workers.sequence import NOT_FINITE

VOCAB = 12


def warm(vocab_size, rows):
    sampler = Sampler(CPU, vocab_size, rows)
    assert sampler.warm_up(torch.float32) == "sampling uses its C kernel"
    return sampler


def penalized(chance, id):
    options = chance.choice(
        [{}, {"repetition_penalty": 3}, {"frequency_penalty": 0.7, "presence_penalty": -0.4}]
    )
    token_ids = chance.choices(range(VOCAB), k=chance.randint(2, 6))
    return sequence(token_ids, id, 2, temperature=0.5, seed=chance.getrandbits(64), **options)


def test_penalties_stay_right_as_sequences_sit_out_and_ids_are_reused():
    chance, noise = random.Random(0), torch.Generator().manual_seed(0)
    sampler, live = warm(VOCAB, 4), [penalized(chance, id) for id in range(9)]
    for _ in range(300):
        some = chance.sample(live, chance.randint(1, 4))
        logits = torch.randn(len(some), VOCAB, generator=noise)
        tokens = sample(logits, some, sampler).token_ids
        assert tokens == sample(logits, some).token_ids
        for each, token in zip(some, tokens, strict=True):
            each.token_ids += [token] * chance.randint(0, 2)
        if chance.random() < 0.3:
            id = chance.randrange(len(live))
            sampler.release([id] * chance.randint(0, 1))
            live[id] = penalized(chance, id)


def test_a_step_reads_only_the_new_tokens_until_the_sequence_is_released():
    read = []

    class Watched(UserList):
        def __getitem__(self, index):
            read.extend(self.data[index])
            return self.data[index]

    sampler, owner = Sampler(CPU, VOCAB, 2), sequence([], 5, 2, repetition_penalty=2)
    owner.token_ids, logits = Watched([1, 2, 3]), torch.zeros(1, VOCAB)
    sampler.draw(logits, [owner])
    owner.token_ids.append(4)
    sampler.draw(logits, [sequence([9], presence_penalty=1)])
    sampler.draw(logits, [owner])
    assert read == [1, 2, 3, 4]
    sampler.release([5])
    sampler.draw(logits, [owner])
    assert read == [1, 2, 3, 4] * 2


def test_a_draw_that_fails_leaves_no_stale_penalty(monkeypatch):
    sampler, owner = Sampler(CPU, 2, 1), sequence([1, 0], prompt_length=1, presence_penalty=2)
    logits = torch.tensor([[1.0, 0.0]])

    def exhausted(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(penalties, "upload", exhausted)
        with pytest.raises(torch.OutOfMemoryError):
            sampler.draw(logits, [owner])
    assert sample(logits, [owner], sampler).token_ids == [1]


@pytest.mark.parametrize("shape", [(2, VOCAB), (1, VOCAB + 1)])
def test_logits_of_another_shape_are_refused(shape):
    with pytest.raises(ValueError, match="1 to 1 rows of 12"):
        warm(VOCAB, 1).draw(torch.zeros(shape), [sequence([0])] * shape[0])


def test_the_c_kernel_without_avx2_and_on_transposed_logits(monkeypatch):
    monkeypatch.setattr(c_kernel, "_HAS_AVX2", False)
    for seed in range(21):
        logits, sequences = batch(seed)
        sampler = warm(logits.shape[1], len(logits))
        assert sample(logits.T.contiguous().T, sequences, sampler).token_ids == released(seed)


def test_the_c_kernel_reads_every_float16():
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16).sort().values
    pairs = torch.cat([values.unfold(0, 2, 1), values.flip(0).unfold(0, 2, 1)])
    tokens = warm(2, len(pairs)).draw(pairs, [sequence([0])] * len(pairs)).tokens
    assert torch.equal(tokens, pairs.float().argmax(1).masked_fill(broken(pairs), NOT_FINITE))


@pytest.mark.parametrize(
    ("field", "neutral"),
    [("keys", 0), ("slot", -1), ("top_k", 1000), ("top_p", 1), ("log_min_p", -torch.inf)],
)
def test_a_kernel_that_ignores_an_option_is_not_used(monkeypatch, field, neutral):
    def careless(logits, options, table):
        options = options.copy()
        options[field] = neutral
        return reference.pick(logits, options, table)

    monkeypatch.setattr(c_kernel, "pick", careless)
    sampler = Sampler(CPU, 1000, 16)
    line = sampler.warm_up(torch.float32)
    assert line.startswith("warning: sampling runs without its C kernel: ArithmeticError")
    assert sample(*batch(3), sampler).token_ids == released(3)


def test_a_kernel_that_overlooks_a_nan_is_not_used(monkeypatch):
    monkeypatch.setattr(
        c_kernel, "pick", lambda logits, *rest: reference.pick(logits.nan_to_num(), *rest)
    )
    assert "ArithmeticError" in Sampler(CPU, 1000, 16).warm_up(torch.float32)


def test_without_triton_a_device_draws_with_torch_and_never_waits(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    logits, sequences = batch(3)
    sequences[2].sampling.logprobs = 2
    with doubled_gpu() as gpu:
        sampler, logits = Sampler(CUDA, logits.shape[1], len(logits)), logits.to(CUDA)
        line = sampler.warm_up(logits.dtype)
        gpu.events.clear()
        draw = sampler.draw(logits, sequences)
        assert set(gpu.events) == {"launch"}
        assert draw.tokens.tolist() == released(3)
    assert line.startswith("warning: sampling runs without its Triton kernel: ModuleNotFoundError")


def test_torch_draws_with_no_operator_that_ascend_leaves_to_its_ai_cpu():
    used = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            used.add((operator.__name__, getattr(result, "dtype", None)))
            return result

    logits, sequences = batch(3)
    sequences[2].sampling.logprobs = 2
    with Watch():
        Sampler(CPU, logits.shape[1], len(logits)).draw(logits, sequences)
    assert {dtype for name, dtype in used if "cumsum" in name} == {torch.float32, torch.int32}
    assert not [name for name, dtype in used if "shift" in name or dtype == torch.float64]
