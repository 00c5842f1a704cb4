"""The double is late where a GPU may be, so that a race gives wrong tokens every time."""

import math

import pytest
import torch

from stepring.v1.worker_pb2 import Failure
from tests.daemon import wait_for
from tests.queued.gpu import CUDA, doubled_gpu
from tests.reference import Reference
from tests.workers.backends.torch import driver
from workers.platform import tensors
from workers.platform.failures import failure_kind
from workers.sampling import pending
from workers.sequence import Row


@pytest.fixture
def gpu():
    with doubled_gpu(lull=math.inf) as gpu:
        yield gpu


@pytest.fixture(scope="module")
def reference(tiny_llama):
    return Reference(tiny_llama)


def fetch(tensor):
    """Its copy on the host, and the event that follows the copy."""
    copy = torch.empty(tensor.shape, pin_memory=True).copy_(tensor, non_blocking=True)
    event = torch.cuda.Event()
    event.record()
    return copy, event


def test_an_event_waits_for_what_came_before_it_and_no_more(gpu):
    values = tensors.upload([1, 2], CUDA, "float32")
    (first, sooner), (second, later) = fetch(values * 2), fetch(values.add_(5))
    assert first.isnan().all()
    assert not sooner.query()
    assert "wait" not in gpu.events
    sooner.synchronize()
    assert (first.tolist(), sooner.query(), later.query()) == ([2, 4], True, False)
    assert second.isnan().all()
    later.synchronize()
    assert second.tolist() == [6, 7]


def test_one_stream_does_not_wait_for_another(gpu):
    values = torch.zeros(1, device=CUDA)
    torch.cuda.synchronize()
    values += 1
    with torch.cuda.stream(torch.cuda.Stream()):
        assert values.item() == 0
    assert values.item() == 1


def test_work_ends_by_itself_once_the_host_is_quiet():
    with doubled_gpu() as gpu:
        copy, event = fetch(torch.ones(1, device=CUDA) + 1)
        wait_for(event.query)
    assert (copy.tolist(), gpu.events.count("wait")) == ([2], 0)


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda values: values.sum().item(), 4),
        (lambda values: values.tolist(), [0, 4]),
        (lambda values: values.cpu().tolist(), [0, 4]),
        (lambda values: len(values.nonzero()), 1),
        (lambda values: len(values[values > 0]), 1),
        (lambda values: len(values.repeat_interleave(values)), 4),
        (lambda values: torch.empty(2).copy_(values, non_blocking=True).tolist(), [0, 4]),
    ],
)
def test_what_needs_a_value_waits_and_is_counted(gpu, read, expected):
    assert read(tensors.upload([0, 2], CUDA) * 2) == expected
    assert gpu.events.count("wait") == 1


def test_a_kernels_error_comes_at_the_next_wait_and_stays(gpu):
    _, event = fetch(torch.ones(2, device=CUDA).index_select(0, tensors.upload([2], CUDA)))
    for wait in event.synchronize, event.query, torch.cuda.synchronize:
        with pytest.raises(RuntimeError, match="out of range") as caught:
            wait()
        assert failure_kind(caught.value) == Failure.KIND_DEVICE


def read_too_early(patch):
    patch.setattr(pending, "record_event", lambda device: None)


def reuse_a_staging_buffer(patch):
    """Each size has one buffer, which the next upload fills without waiting for the last."""
    buffers = {}

    def to_device(tensor, target):
        buffer = buffers.setdefault((tensor.shape, tensor.dtype), tensor.pin_memory())
        return buffer.copy_(tensor).to(target, non_blocking=True)

    patch.setattr(tensors, "to_device", to_device)


@pytest.mark.parametrize("race", [None, read_too_early, reuse_a_staging_buffer])
def test_a_race_gives_wrong_tokens(tiny_llama, reference, gpu, monkeypatch, race):
    backend = driver.start(tiny_llama, 4, device="cuda", dtype="float32", block_size=32)
    backend.write_blocks(range(4), backend.read_blocks(range(4)).zero_())
    if race:
        race(monkeypatch)
    prompt = list(range(100, 120))
    sequence = driver.sequence(prompt, [1])
    for _ in range(3):  # each is launched behind the last, with no wait between them
        backend.forward([Row(sequence, 5)])
        sequence.computed += 5
    driver.generate(backend, [sequence], 4)
    expected = reference.logits(sequence.token_ids[:-1])
    assert (sequence.token_ids[20:] == expected[19:].argmax(1).tolist()) == (race is None)
