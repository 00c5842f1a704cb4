"""Two ranks' agents in this process, on a GPU that runs nothing until someone waits for it."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from stepring.v1.executor_pb2 import KvInfo
from stepring.v1.worker_pb2 import Fetch, Hosts, Locks, Spec
from tests.queued.gpu import CUDA, doubled_gpu
from workers.backends.vllm.blocks import KvBlocks
from workers.placement import Placement
from workers.platform import device
from workers.transfer import agent, endpoint
from workers.transfer.transport import Inline

HOSTS = Hosts(by_rank=["127.0.0.1"])
DEVICE_ID = 3


class Rank:
    """As under vLLM, its passes are not on the stream that a new thread starts with."""

    def __init__(self):
        self.passes = torch.cuda.Stream()
        with torch.cuda.stream(self.passes):
            self.cache = torch.zeros(3, 8, dtype=torch.uint8, device=CUDA)
            self.passes.synchronize()
            blocks = KvBlocks([[self.cache]], 2)
            self.agent = agent.TransferAgent(
                SimpleNamespace(
                    spec=Spec(device="cuda"),
                    placement=Placement(0, 1, 0, 1, DEVICE_ID),
                    read_blocks=blocks.read,
                    write_blocks=blocks.write,
                )
            )
            self.agent.kv = KvInfo(block_size=4, layout={"block_bytes": 8})
            self.agent.enter(1)

    def queue_a_pass(self, writing):
        with torch.cuda.stream(self.passes):
            self.cache.fill_(writing)


@pytest.fixture
def gpu(monkeypatch):
    run = threading.Thread.run

    def run_with_the_device(thread):
        with gpu:
            run(thread)

    with doubled_gpu(lull=math.inf) as gpu:
        monkeypatch.setattr(threading.Thread, "run", run_with_the_device)
        yield gpu


@pytest.fixture
def prefill(gpu):
    rank = Rank()
    yield rank
    assert rank.agent._endpoint._wire._server.stop(None).wait(30)


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_pull_comes_after_the_passes_on_both_sides_and_holds_up_neither(gpu, prefill):
    decode = Rank()
    offer = {"sources": [prefill.agent.offer(HOSTS)]}
    prefill.queue_a_pass(writing=7)
    decode.queue_a_pass(writing=9)  # for the blocks' last owner
    gpu.events.clear()
    prefill.agent.apply(Locks(handle="h", block_ids=[0], tokens=4))
    assert "wait" not in gpu.events
    prefill.passes.synchronize()  # as the reply does, which gives out the handle
    with torch.cuda.stream(prefill.passes):
        prefill.cache[2].fill_(8)  # another sequence's block
    later = prefill.passes.record_event()

    pull = {"handle": "h", "end_token": 4, "block_ids": [1]}
    fetch = Fetch(epoch=1, offer=offer, hosts=HOSTS, seconds=60, **pull)
    fetched = decode.agent.fetch(fetch).result(60).fetched
    assert (fetched.error.message, fetched.bytes) == ("", 8)
    assert not later.query()
    with torch.cuda.stream(decode.passes):
        assert decode.cache.tolist() == [[9] * 8, [9] * 8, [7] * 8]


def test_the_transport_is_made_on_a_thread_that_has_the_ranks_device(prefill, monkeypatch):
    thread, seen = threading.local(), []

    def make_transport(spec, host):
        seen.append(getattr(thread, "device_id", 0))
        return Inline()

    monkeypatch.setattr(device, "set_device", lambda _, id_: setattr(thread, "device_id", id_))
    monkeypatch.setattr(endpoint, "make_transport", make_transport)
    prefill.agent = Rank().agent
    with ThreadPoolExecutor(1) as lane:
        lane.submit(prefill.agent.offer, HOSTS).result(60)
    assert seen == [DEVICE_ID]
