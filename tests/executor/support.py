"""The doubles' names as backends, and a step for them."""

from stepring.v1 import executor_pb2 as pb
from tests.daemon import prefill

NULL, FAULTY = "tests.doubles:NullBackend", "tests.doubles:FaultyBackend"


def step_of(token, id_=1, **fields):
    """Adds a sequence of one token. The doubles answer with that token plus one."""
    return prefill(pb.NewSequence(id=id_, token_ids=[token], block_ids=[id_]), **fields)
