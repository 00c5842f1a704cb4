"""An NPU's kept memory, on vllm-ascend's worker and the double of CANN's library."""

import os
import shutil
import signal
from types import SimpleNamespace

import psutil
import pytest
import torch

from stepring.v1.worker_pb2 import Spec
from tests.conformance.rounding import rounded_reference
from tests.daemon import generate, is_gone, run_daemon, wait_for
from tests.integration.ascend.emulated import NPU
from tests.integration.vllm_support import prompt
from tests.workers.kept.support import changed, retrain
from workers.errors import OutOfMemoryError
from workers.kept import KeptMemory
from workers.platform.graphs import PASSES_BEFORE_CAPTURE
from workers.store import Store

pytestmark = pytest.mark.usefixtures("double")


def memory_owner_of(pid):
    children = psutil.Process(pid).children(recursive=True)
    living = (each for each in children if each.status() != psutil.STATUS_ZOMBIE)
    [owner] = (each for each in living if "workers.platform.ascend.memory_owner" in each.cmdline())
    return owner


def allocations(owner):
    links = (os.path.realpath(f"/proc/{owner.pid}/fd/{fd}") for fd in range(64))
    return sum("memfd:npu" in each for each in links)


def test_the_memory_owner_frees_what_the_store_drops():
    memory = KeptMemory(Spec(keep_memory=True), store := Store(), torch.device("npu", 1))
    owner = memory_owner_of(os.getpid())
    for size in 1 << 20, 5 << 20:
        mapping, found = memory.cache("model", size)
        assert not found
        assert not mapping.tensor(0, size).any()
        wait_for(lambda: allocations(owner) == 1)
    with pytest.raises(OutOfMemoryError, match="aclrtMallocPhysical"):
        memory.cache("other", 9 << 30)
    store.drop(*store.names())
    assert owner.wait(10) == 0


def test_a_replacement_maps_the_weights_and_kv_that_the_memory_owner_holds(tiny_llama, tmp_path):
    def assert_rides_through(fault, model):
        [output] = generate(daemon, [asked := prompt(150, seed=len(model.name))], 40, fault)
        rounded_reference(model, "float16").assert_greedy(asked, output)

    def kill():
        os.kill(*daemon.worker_pids, signal.SIGKILL)

    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    new = changed(tiny_llama, tmp_path / "new", retrain)
    with run_daemon(folder, kv_blocks=8, weights_dir=tmp_path, **NPU) as daemon:
        owner = memory_owner_of(daemon.process.pid)
        shutil.rmtree(folder)
        assert_rides_through(kill, tiny_llama)
        assert daemon.client.status().groups[0].reclaimed_tokens >= 150

        daemon.client.update_weights(str(new))
        assert_rides_through(kill, new)
        assert not daemon.client.status().workers[0].not_kept

        owner.kill()
        assert_rides_through(kill, new)
        assert daemon.logged("the process that held this rank's weights and KV has ended")

        owner = memory_owner_of(daemon.process.pid)
        daemon.kill()
        wait_for(lambda: is_gone(owner.pid))


def test_vllms_dispatcher_offers_a_graph_only_once_it_is_captured(tiny_llama):
    from vllm.config import CUDAGraphMode
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher

    from workers.backends.vllm.kept.late_graphs import LateGraphs

    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 2, 4]}
    arguments = EngineArgs(str(tiny_llama), skip_tokenizer_init=True, compilation_config=graphs)
    dispatcher = CudagraphDispatcher(arguments.create_engine_config())
    dispatcher.initialize_cudagraph_keys(CUDAGraphMode.FULL_DECODE_ONLY, 1)
    slots, captured = SimpleNamespace(slot_mapping=SimpleNamespace(gpu=torch.ones(4))), []
    runner = SimpleNamespace(
        cudagraph_dispatcher=dispatcher,
        input_batch=SimpleNamespace(block_table=SimpleNamespace(block_tables=[slots])),
        capture_model=lambda: captured.extend(dispatcher.get_capture_descs()),
    )
    memory = KeptMemory(Spec(), Store(), torch.device("npu", 0))
    late, offered = LateGraphs(runner, memory), []
    for _ in range(PASSES_BEFORE_CAPTURE + 4):
        late.before_pass()
        modes = {rows: dispatcher.dispatch(rows, uniform_decode=True)[0] for rows in (1, 2, 4)}
        offered.append([rows for rows, mode in modes.items() if mode == CUDAGraphMode.FULL])
    assert offered == [[]] * PASSES_BEFORE_CAPTURE + [[4], [2, 4], [1, 2, 4], [1, 2, 4]]
    assert [[each.num_tokens for each in batches] for _, batches in captured] == [[4], [2], [1]]
    assert slots.slot_mapping.gpu.tolist() == [-1] * 4
