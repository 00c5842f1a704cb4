"""Launches forward passes, each before the one ahead of it has been read.

The model's part of pass n+1 is queued first, and takes its input tokens on the device. Only then
does the host wait for pass n, and it queues the sampler of n+1 while that model runs. So the device
always has work, and the sampler still sees every token.
"""

import threading
from collections.abc import Callable

from workers.backends.base import Backend
from workers.errors import HaltedError
from workers.sampling.feedback import Drawn, Feedback
from workers.sampling.pending import Pending
from workers.sampling.prompt_logprobs import PromptScores, score_prompts
from workers.sequence import Row, Sampled, Sequence


class Launcher:
    """At most one pass is unread. When it is read differs by rank, and so must decide nothing."""

    def __init__(self, backend: Backend) -> None:
        self.overlaps = backend.spec.overlap
        self.unread: Pending | None = None
        self.scores: PromptScores | None = None  # of the prompts in the latest pass
        self.lock = threading.RLock()  # held while the callbacks run
        self._backend = backend
        self._callbacks: list[Callable[[Sampled], None]] = []
        self._latest: Drawn | None = None
        self._is_abandoned = False

    @property
    def is_ahead(self) -> bool:
        """Whether some rank may not yet have read the last pass's tokens."""
        return self._latest is not None

    def is_unread(self, pending: Pending) -> bool:
        return self.unread is pending

    def launch(self, rows: list[Row]) -> list[Sequence]:
        """Returns those that sample, and has then read all earlier passes. No rows make a dummy."""
        backend, latest, self._latest = self._backend, self._latest, None
        if not rows:
            backend.forward_dummy()
            self.mark()
            return []
        feedback = Feedback(rows, latest) if latest else None
        backend.forward(rows, feedback if feedback and feedback.sequences else None)
        return self.sample(rows)

    def sample(self, rows: list[Row]) -> list[Sequence]:
        """The second half of `launch`, once the backend has queued the model.

        An unfinished prompt draws too, so that a NaN fails its chunk before anyone shares the KV.
        """
        backend = self._backend
        self.scores = score_prompts(rows, backend.logits_after, backend.spec, backend.leads_group)
        self.wait()
        sequences = [row.sequence for row in rows]
        unfinished = {row.sequence for row in rows if not row.samples}
        self.unread = pending = backend.sample(sequences)
        if self.overlaps and pending.tokens is not None:
            self._latest = Drawn(sequences, pending.tokens, unfinished)
        return [each for each in sequences if each not in unfinished] if unfinished else sequences

    def take(self) -> Pending:
        """Waits for the pass just launched, on every rank. The next takes its tokens as known."""
        pending, self._latest = self.unread, None
        self.wait()
        assert pending
        return pending

    def mark(self) -> None:
        """Treats what else has been queued, such as block moves, as a pass with no tokens."""
        self.wait()
        self.unread = Pending(self._backend.device)

    def then(self, callback: Callable[[Sampled], None]) -> None:
        """Calls it, in turn, once all that is launched is done. Without overlap, that is now."""
        with self.lock:
            if self.unread is None:
                callback(Sampled([]))
                return
            self._callbacks.append(callback)
        if not self.overlaps:
            self.wait()

    def wait(self) -> None:
        if pending := self.unread:
            self.read(pending)
        self.check()

    def check(self) -> None:
        if self._is_abandoned:
            raise HaltedError("the pass before this one has failed")

    def read(self, pending: Pending) -> None:
        """On any thread. Of those that wait for a pass, the first to wake calls its callbacks."""
        pending.wait()
        with self.lock:
            if self.unread is pending:
                sampled = pending.result()
                while self._callbacks:
                    self._callbacks.pop(0)(sampled)
                self.unread = None

    def abandon(self) -> None:
        """For good, after a failure: what is queued may never finish."""
        with self.lock:
            self.unread, self._callbacks, self._is_abandoned = None, [], True
