"""What the ranks of mesh.py run."""

import gc
import math
import random
import time
from pathlib import Path

import psutil
import torch

from stepring.v1.worker_pb2 import Store
from tests.queued.gpu import doubled_gpu
from tests.workers.backends.torch.driver import dense, generate, sequence
from workers.backends.torch import TorchBackend
from workers.backends.torch.attention import Attention
from workers.backends.torch.config import model_config
from workers.backends.torch.context_parallel import ContextParallelAttention
from workers.backends.torch.experts import SparseMoe
from workers.backends.torch.kernel_batch import KernelBatch
from workers.backends.torch.linear import Linear
from workers.backends.torch.memory_plan import weight_bytes
from workers.backends.torch.shard import Shard
from workers.backends.torch.vocabulary import ParallelVocabulary
from workers.backends.torch.weights import Weights
from workers.distributed.groups import Groups
from workers.distributed.rendezvous import Rendezvous
from workers.errors import OutOfMemoryError, WorkerError

CPU = torch.device("cpu")
KINDS = ("tp", "cp", "dp", "ep", "etp")


class Started:
    """A loaded backend that agrees with the other DP groups as the runner does."""

    def __init__(self, spec, placement):
        self._backend = TorchBackend(spec, placement)
        self.kv = self.allocate(self.load().device_blocks)

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def run(self, rows):
        assert self.spec.dp == 1 or self.sync_dp(sum(row.count for row in rows))
        return self._backend.run(rows)

    def idle(self):
        """Until no DP group has work. Returns how many dummy passes that took."""
        passes = 0
        while self.spec.dp > 1 and self.sync_dp(0):
            self.forward_dummy()
            passes += 1
        return passes


def serve(spec, placement, lengths=(1, 2, 7, 33, 70), chunk=30):
    """Ragged chunks and decodes in dirty blocks, then a swap, and then a prefix hit.

    Each DP group has other prompts, and later ones have fewer. Returns each sequence's tokens with
    the logprobs of its last four, and the number of dummy passes.
    """
    backend = Started(spec, placement)
    group, size = placement.rank // (spec.tp * spec.cp), backend.kv.block_size
    rng = random.Random(group)
    free = rng.sample(range(backend.kv.device_blocks), backend.kv.device_blocks)

    def soil(block_ids):
        nans = torch.full((len(block_ids), backend.kv.layout.block_bytes), 255, dtype=torch.uint8)
        backend.write_blocks(block_ids, nans)

    def take(count):
        return [free.pop() for _ in range(count)]

    def new(id, prompt, shared=()):
        table = [*shared, *take(math.ceil((len(prompt) + 3) / size) - len(shared))]
        options = {"temperature": id % 2, "seed": id, "logprobs": 2**20}
        return sequence(prompt, table, id, **options)

    def run(sequences, count):
        by_id = generate(backend, sequences, count, lambda: rng.randint(1, chunk))
        for id, entries in by_id.items():
            logprobs.setdefault(id, []).extend(entries)

    soil(free)
    logprobs = {}
    lengths = lengths[: max(1, len(lengths) - 2 * group)]
    sequences = [new(id, rng.choices(range(500), k=n)) for id, n in enumerate(lengths)]
    run(sequences, 2)
    for each in sequences:
        swapped = backend.read_blocks(each.block_ids)
        soil(each.block_ids)
        each.block_ids = take(len(each.block_ids))
        backend.write_blocks(each.block_ids, swapped)
    run(sequences, 2)

    longest = sequences[-1]
    hits = longest.computed // size
    hit = new(len(lengths), [*longest.token_ids[: hits * size], 5], longest.block_ids[:hits])
    hit.computed = hits * size
    run([hit], 4)
    outputs = [
        (s.token_ids, dense(logprobs[s.id]).numpy() if logprobs[s.id] else None)
        for s in (*sequences, hit)
    ]
    return outputs, backend.idle()


def serve_on_gpus(spec, placement):
    """Twice on doubled GPUs, with the replays and waits. The second time, rank 1 cannot capture."""
    spec.device, spec.dtype, spec.kv_blocks = "cuda", "float16", 16
    spec.limits.max_step_sequences = 4
    with doubled_gpu() as gpu:
        backend, results = Started(spec, placement), []
        for _ in range(2):
            gpu.events.clear()
            sequences = [sequence(range(id, 3 * id + 2), [id], id) for id in range(3)]
            generate(backend, sequences, 4)
            counts = gpu.events.count("replay"), gpu.events.count("wait")
            results.append(([s.token_ids for s in sequences], counts))
            if placement.rank == 1:
                torch.cuda.graph.side_effect = RuntimeError("CUDA error: out of streams")
            backend.allocate(16)
    return results


def serve_with_a_rank_astray(spec, placement):
    """The last rank stands for other hardware: it would sample, and route, quite differently."""
    if placement.rank == placement.world_size - 1:
        logits, route = ParallelVocabulary.logits, SparseMoe._route
        ParallelVocabulary.logits = lambda *arguments: -logits(*arguments)
        SparseMoe._route = lambda *arguments: route(*arguments).roll(1, dims=1)
    return serve(spec, placement)


def count_work(spec, placement, length):
    """What this rank reads, stores and computes for one prompt."""
    counts = dict.fromkeys(["read", "read of experts", "keys", "projected"], 0)
    spec.backend_options = '{"enforce_eager": true}'  # a graph's replay would go uncounted

    def count(owner, method, key, amount):
        original = getattr(owner, method)

        def counting(*arguments, **options):
            result = original(*arguments, **options)
            counts[key] += amount(result, *arguments)
            return result

        setattr(owner, method, counting)

    count(Weights, "read", "read", lambda result, *_: result.nbytes)
    count(Weights, "read", "read of experts", lambda t, _, name, *s: t.nbytes * ("experts" in name))
    backend = Started(spec, placement)
    folder = Path(spec.model_dir)
    config, weights = model_config(spec), Weights(folder, torch.float32, CPU)
    counts["budgeted"] = weight_bytes(config, weights, Shard.of(config, backend.groups))
    for kind in Attention, ContextParallelAttention:
        count(kind, "mix", "keys", lambda _, self, queries, keys, *rest: keys.shape[2])
    count(KernelBatch, "attend", "keys", lambda _, self, *rest: int(self.pages.positions.max()) + 1)
    count(Linear, "__call__", "projected", lambda result, *_: len(result))
    blocks = list(range(length // backend.kv.block_size + 1))
    generate(backend, [sequence(range(length), blocks)], 1)
    backend.idle()
    return counts | {
        "kv bytes": backend.read_blocks(blocks[:-1]).nbytes,
        "block size": backend.kv.block_size,
        "blocks": backend.kv.device_blocks,
    }


def refusal(spec, placement):
    try:
        TorchBackend(spec, placement).load()
    except OutOfMemoryError as error:
        return str(error)


def serve_across_a_rebuild(spec, placement):
    backend = Started(spec, placement)
    running = sequence(range(100, 120), [3, 1])
    generate(backend, [running], 3)
    backend.groups.close()
    backend.groups.connect(f"{spec.rendezvous}-again", CPU)
    generate(backend, [running], 3)
    return running.token_ids


def use_every_collective(spec, placement):
    groups = Groups(spec, placement)
    groups.connect(spec.rendezvous, CPU)
    results = {}
    for kind in KINDS:
        group, own = getattr(groups, kind), torch.tensor([float(placement.rank)])
        parts = 10 * own + torch.arange(group.size)[:, None]
        with torch.inference_mode():
            tensors = (
                group.all_gather(own),
                group.all_reduce(own.clone()),
                group.broadcast(own.clone()),
                group.all_to_all(parts),
                group.reduce_scatter(parts),
            )
        results[kind] = [tensor.flatten().tolist() for tensor in tensors]
    return results


def rebuild(spec, placement, rendezvous):
    """The threads and descriptors at first, and then when connected, asked again and closed."""
    gc.disable()
    process, groups = psutil.Process(), Groups(spec, placement)

    def held():
        return process.num_threads(), process.num_fds()

    def listening():
        return {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}

    at_first, rounds = held(), []
    for address in rendezvous:
        meeting = Rendezvous(spec, placement.rank)
        if placement.rank == 0 and address.startswith("tcp"):
            meeting.host(Store(ip="127.0.0.1", port=int(address.rpartition(":")[2])))
        groups.connect(address, CPU)
        handle, addresses = id(groups.ep.handle), listening()
        groups.connect(address, CPU)
        kept = handle == id(groups.ep.handle)
        total = groups.ep.all_reduce(groups.etp.all_reduce(torch.ones(1))).item()
        groups.mesh.all_reduce(torch.ones(1))
        groups.close()
        groups.close()
        del meeting
        # A joined thread lingers in /proc for a moment.
        settled, patience = (rounds[0][-1], 10) if rounds else (at_first, 1)
        deadline = time.monotonic() + patience
        while held() != settled and time.monotonic() < deadline:
            time.sleep(0.01)
        rounds.append((kept, total, addresses, held()))
    return at_first, rounds


def outlive_a_peer(spec, placement):
    """Rank 1 drops out of a live mesh. Returns rank 0's errors, and a sum on the rebuilt mesh."""
    groups, errors = Groups(spec, placement), []
    groups.connect(spec.rendezvous, CPU)
    for _ in range(2):
        try:
            if placement.rank == 0:
                groups.tp.all_reduce(torch.ones(1))
        except (RuntimeError, WorkerError) as error:
            errors.append(error.with_traceback(None))
        groups.close()
    groups.connect(f"{spec.rendezvous}-again", CPU)
    return errors, groups.tp.all_reduce(torch.ones(1)).item()
