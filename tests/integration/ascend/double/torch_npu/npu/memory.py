"""vllm-ascend names these in annotations."""


class NPUPluggableAllocator:
    pass


class MemPool:
    pass
