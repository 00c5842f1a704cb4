"""A rank's record of the blocks that no step may write."""

from stepring.v1.worker_pb2 import Locks
from workers.transfer.exports import Exports


def test_a_shared_block_is_leased_until_its_last_lease_ends():
    exports = Exports(stream=None)
    leased = exports.leased  # the step's rules keep this view
    exports.lock(Locks(handle="a", block_ids=[1, 2], tokens=32))
    exports.lock(Locks(handle="b", block_ids=[1, 3], tokens=32))
    assert set(leased) == {1, 2, 3}

    exports.unlock(["a", "a", "unknown"])
    assert set(leased) == {1, 3}
    exports.unlock(["b"])
    assert not leased

    exports.lock(Locks(handle="c", block_ids=[2], tokens=1))
    assert set(leased) == {2}
    exports.clear()
    assert not leased
