"""Sorts torch_npu's errors. Nearly all are a plain RuntimeError, so only the text tells."""

import re

from stepring.v1.worker_pb2 import Failure


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


def _codes(*codes: str) -> str:
    """A bare number would also match a pid or a size."""
    return rf"(?:error code(?: is|:)|runtime result =) ?(?:{'|'.join(codes)})\b"


# The first match counts. One fault often shows as several: a broken link also times out a task
# on the device, and a crashed kernel also fails the next collective.
_RULES = (
    (
        Failure.KIND_OUT_OF_MEMORY,
        _any_of(
            "NPU out of memory",
            "host out of memory",
            r"\bEL0004\b",
            _codes("200000", "207001", "207018"),
            r"HCCL function error: .*, error code is 24\b",
        ),
    ),
    (
        Failure.KIND_DEVICE,
        _any_of(r"\bUCE ERROR", "HBM MULTI BIT ECC ERROR", "SUSPECT MEM ERROR"),
    ),
    (
        Failure.KIND_NETWORK,
        _any_of(
            "HCCS LINK ERROR",
            "UB LINK ERROR",
            "HCCL OP RETRY FAILED",
            "SUSPECT REMOTE ERROR",
            # A peer did not take part in a collective, or did not connect, in time.
            r"\bEI000[26]\b",
            _codes("107020", "507056", "507057"),
        ),
    ),
    (
        Failure.KIND_DEVICE,
        _any_of(
            # 507xxx: faults of the AI cores, the task scheduler and the driver.
            _codes(r"507\d{3}", "207004", "500004"),
            r"reason=\[?(?:aicore|aicpu|vector core) (?:exception|timeout)",
        ),
    ),
    (
        Failure.KIND_NETWORK,
        _any_of(
            "HCCL function error",
            r"\bERR02200\b",
            "Watchdog caught collective operation timeout",
            "the current working operator name is [Hh]ccl",
        ),
    ),
)


def failure_kind(error: BaseException) -> Failure.Kind.ValueType:
    """The kind of the earliest error that has one, among `error` and those that led to it."""
    chain = [error]
    while (earlier := _earlier(chain[-1])) is not None and earlier not in chain:
        chain.append(earlier)
    for link in reversed(chain):
        for kind, pattern in _RULES:
            if pattern.search(str(link)):
                return kind
    return Failure.KIND_UNSPECIFIED


def _earlier(error: BaseException) -> BaseException | None:
    return error.__cause__ if error.__suppress_context__ else error.__context__
