"""Holds an output to a grammar."""

from collections.abc import Collection
from concurrent.futures import Future
from time import thread_time
from typing import Any

import numpy as np
from llguidance import LLMatcher

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Spec
from workers.constraints.base import Constraint, Ruling
from workers.constraints.masks import Mask, mask_bytes
from workers.errors import Refusal
from workers.grammars import matchers

# A token may draw on this many tokens' worth of time, if those before it have not.
BURST_TOKENS = 20
COMPILE_TIMEOUT = 60.0


class GrammarConstraint(Constraint):
    """llguidance's fuel bounds one mask, but an ambiguous grammar can burn it all at every token.

    So CPU time is counted too. That differs from run to run, and only one rank may decide by it.
    """

    field = "grammar"

    def __init__(self, fresh: Future[LLMatcher], stop_ids: Collection[int], spec: Spec) -> None:
        self._fresh = fresh
        self._own: LLMatcher | None = None
        self._stops = Mask.of(stop_ids, spec.vocab_size)
        self._everything = Mask.everything(spec.vocab_size)
        self._bytes = mask_bytes(spec.vocab_size)
        self._allowance = spec.limits.max_grammar_token_seconds
        self._credit = BURST_TOKENS * self._allowance

    def restrict(self, ruling: Ruling) -> None:
        matcher, started = self._matcher, thread_time()
        mask = Mask(np.frombuffer(matcher.compute_bitmask(), np.uint8, self._bytes))
        matchers.check(matcher)
        # The matcher's own end token lies past the vocabulary.
        ruling.keep_only(mask & self._everything | self._stops if matcher.is_accepting() else mask)
        self._charge(started)

    def follow(self, token: int) -> None:
        matcher, started = self._matcher, thread_time()
        matcher.consume_token(token)
        matchers.check(matcher)
        self._credit = min(self._credit + self._allowance, BURST_TOKENS * self._allowance)
        self._charge(started)

    def save(self) -> Any:
        """A matcher's own rollback cannot undo an error, and keeps a mask that may be stale."""
        saved = super().save()
        self._own = self._own and self._own.deep_copy()
        return saved

    @property
    def _matcher(self) -> LLMatcher:
        if self._own is None:
            self._own = self._fresh.result(COMPILE_TIMEOUT).deep_copy()
        return self._own

    def _charge(self, started: float) -> None:
        self._credit -= thread_time() - started
        if self._credit < 0:
            why = f"takes over max_grammar_token_seconds, {self._allowance:g}, for each token"
            raise Refusal(matchers.FIELD, why, pb.CODE_RESOURCE_EXHAUSTED)
