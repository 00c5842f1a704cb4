"""The texts follow the formats in torch_npu's NPUException.h, HCCLUtils.hpp and NPUQueue.cpp."""

import pytest

from stepring.v1.worker_pb2 import Failure
from workers.platform.ascend import failure_kind

FOOTER = "\n[ERROR] 2026-01-01-00:00:00 (PID:507015, Device:0, RankID:0) "


def acl(what, code, detail=""):
    return (
        f"copy:CopyKernel.cpp:57 NPU function error: {what}, error code is {code}"
        f"{FOOTER}ERR00100 PTA call acl api failed\n{detail}"
    )


def hccl(code, detail=""):
    return (
        f"create:HCCLUtils.cpp:89 HCCL function error: HcclCommInitRootInfo(ranks, &info), error "
        f"code is {code} {FOOTER}ERR02200 DIST call hccl api failed.\n{detail}"
    )


def queued(operator, detail=""):
    return (
        "The Inner error is reported as above. The process exits for this inner error, and the "
        f"current working operator name is {operator}.{FOOTER}ERR00100 PTA call acl api failed.\n"
        f"{detail}"
    )


SYNC = "AclrtSynchronizeStreamWithTimeout(stream)"
TEXTS = {
    Failure.KIND_OUT_OF_MEMORY: [
        "NPU out of memory. Tried to allocate 2.00 GiB (NPU 0; 60.96 GiB total capacity)",
        acl("aclrtMallocHost", 207001),
        hccl(24),
        hccl(15, "EL0004: Failed to allocate memory."),
        queued("HcclAllreduce", "EL0004: Failed to allocate memory."),
    ],
    Failure.KIND_DEVICE: [
        acl("UCE ERROR", 507053),
        "HBM MULTI BIT ECC ERROR, ",
        acl(SYNC, 507015),
        acl("SetDevice(device_id)", 507033),
        "rtStreamSynchronize execute failed, reason=[vector core exception]",
        queued("HcclAllreduce", "synchronize stream failed, runtime result = 507035"),
    ],
    Failure.KIND_NETWORK: [
        acl("HCCS LINK ERROR", 507056),
        acl("SUSPECT REMOTE ERROR", 507057),
        "HCCL OP RETRY FAILED, ",
        acl(SYNC, 507048, "EI0002: The wait execution of the Notify register times out."),
        hccl(9),
        queued("HcclAllGather"),
    ],
    Failure.KIND_UNSPECIFIED: [
        acl("call aclnnMatmul failed", 161002, "EZ1001: the shapes do not match"),
        acl("FORCE STOP", 107022),
        queued("aclnnIndex"),
        "ALLREDUCE ERROR in a tensor of 207001 elements",
    ],
}


@pytest.mark.parametrize(("kind", "text"), [(k, t) for k, texts in TEXTS.items() for t in texts])
def test_kind(kind, text):
    assert failure_kind(RuntimeError(text)) == kind


def test_the_first_fault_in_a_chain_counts():
    memory, cleanup, wrapper = RuntimeError(hccl(24)), RuntimeError(hccl(9)), ValueError("failed")
    cleanup.__context__ = memory
    wrapper.__cause__ = cleanup
    assert failure_kind(wrapper) == Failure.KIND_OUT_OF_MEMORY
    cleanup.__cause__ = None  # as `raise ... from None` does
    assert failure_kind(wrapper) == Failure.KIND_NETWORK


def test_a_chain_may_loop():
    error = RuntimeError(hccl(9))
    error.__cause__ = error
    assert failure_kind(error) == Failure.KIND_NETWORK
