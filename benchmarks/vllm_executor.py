"""Tokens/s of vLLM's CPU worker under stepring's daemon, and under vLLM's own `mp` executor.

Both have a thread on each of this process's cores.
"""

from collections.abc import Iterator

from benchmarks.figures import Figure, rounds
from benchmarks.machine import VLLM_ENVIRONMENT, VLLM_PYTHON
from benchmarks.peers import VLLM_SIZES, vllm
from benchmarks.race import compare, race, through_daemon
from tests.checkpoints import smollm2
from tests.daemon import run_daemon

ROUNDS = 5
BLOCK_SIZE, KV_BLOCKS = 128, 48


def figures() -> Iterator[Figure]:
    with (
        run_daemon(
            smollm2(),
            command=[VLLM_PYTHON, "-P", "-m", "executor"],
            env=VLLM_ENVIRONMENT,
            backend="vllm",
            device="cpu",
            dtype="float32",
            block_size=BLOCK_SIZE,
            kv_blocks=KV_BLOCKS,
            max_model_len=VLLM_SIZES["max_model_len"],
            max_step_tokens=VLLM_SIZES["max_num_batched_tokens"],
            max_step_sequences=VLLM_SIZES["max_num_seqs"],
            backend_options={"enforce_eager": True},
        ) as daemon,
        # vLLM keeps one block for itself.
        vllm(
            VLLM_PYTHON,
            dtype="float32",
            distributed_executor_backend="mp",
            enforce_eager=True,
            block_size=BLOCK_SIZE,
            num_gpu_blocks_override=KV_BLOCKS + 1,
        ) as mp,
    ):
        engines = {"vllm backend": through_daemon(daemon.address), "vLLM's mp executor": mp}
        yield from compare(race(engines, rounds(ROUNDS)), *engines, 1, 1)
