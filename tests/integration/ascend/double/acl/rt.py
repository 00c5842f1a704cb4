"""CANN's Python binding, which vllm-ascend imports for its sleep mode."""


def memcpy(*args):
    raise NotImplementedError
