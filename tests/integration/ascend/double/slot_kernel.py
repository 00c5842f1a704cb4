"""vllm-ascend maps positions to KV slots with a Triton kernel, and Triton needs the NPU too."""

from itertools import pairwise


class _Kernel:
    def __getitem__(self, grid):
        return self._run

    @staticmethod
    def _run(tokens, limit, starts, positions, tables, stride, block_size, slots, PAD_ID, **_):
        for row, (start, end) in enumerate(pairwise(starts)):
            at = positions[start:end]
            slots[start:end] = tables[row, at // block_size] * block_size + at % block_size
        slots[tokens:limit] = PAD_ID


def install():
    from vllm.v1.worker import block_table

    block_table._compute_slot_mapping_kernel = _Kernel()
