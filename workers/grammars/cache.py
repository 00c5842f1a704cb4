"""The grammars that a worker has compiled, each as a matcher that has seen no token."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher

from stepring.v1.worker_pb2 import Spec
from workers.grammars import matchers

_THREADS = 8  # more than the daemon keeps busy
_MOST_GRAMMARS = 1024
# llguidance does not tell a grammar's size, but that grows with the time that it took to compile.
_MOST_SECONDS = 8.0


class Grammars:
    """Any thread may use it. What it holds changes no token and no verdict."""

    def __init__(self, spec: Spec, samples: bool = True) -> None:
        """A rank that does not sample for its DP group compiles nothing."""
        self._vocabulary, self._samples = spec.vocabulary, samples
        self._compiling = ThreadPoolExecutor(_THREADS, "grammar")
        self._lock, self._building_tokenizer = threading.Lock(), threading.Lock()
        self._matchers: dict[bytes, Future[LLMatcher]] = {}  # the longest unused first
        self._seconds: dict[bytes, float] = {}

    def prepare(self, compiled: bytes) -> Future[LLMatcher] | None:
        """Does not wait. Raises a Refusal, on all ranks alike, unless it is from CompileGrammar."""
        name, lark = matchers.unseal(compiled, self._vocabulary)
        if not self._samples:
            return None
        with self._lock:
            known = self._matchers.pop(name, None)
            self._matchers[name] = future = known or self._compiling.submit(
                self._compile, name, lark
            )
            self._evict()
        return future

    def _compile(self, name: bytes, lark: str) -> LLMatcher:
        with self._building_tokenizer:
            matchers.tokenizer_for(self._vocabulary)
        started = time.thread_time()
        matcher = matchers.new_matcher(lark, self._vocabulary)
        matcher.compute_bitmask()  # so that every copy starts with its first mask
        with self._lock:
            if name in self._matchers:
                self._seconds[name] = time.thread_time() - started
                self._evict()
        return matcher

    def _evict(self) -> None:
        while len(self._matchers) > _MOST_GRAMMARS or sum(self._seconds.values()) > _MOST_SECONDS:
            oldest = next(iter(self._matchers))
            del self._matchers[oldest]
            self._seconds.pop(oldest, None)
