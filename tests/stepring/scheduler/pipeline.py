"""A planner and the real runner, with steps in flight between them, and faults."""

from collections import deque

from stepring import Output, StepringError
from stepring.scheduler.planner import Planner
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import KvCounts
from tests.stepring.scheduler.support import make_runner
from workers.engine.kept_kv import KeptKv, as_kept
from workers.engine.runner import Runner
from workers.store import Store


class Pipeline:
    """Requests run only when they are answered, or when a fault says that they had."""

    def __init__(self, info, depth=2, **options):
        self.planner, self.depth, self.results = Planner(info, **options), depth, []
        self._sent = deque()
        self._start_cold()

    def add(self, prompt, generated=(), extras=None, **sampling):
        """Gives the list that its outputs go to."""
        outputs = Outputs()
        sampling = pb.Sampling(**sampling)
        outputs.id = self.planner.add(prompt, sampling, outputs.append, generated, **extras or {})
        return outputs

    def send(self):
        while self.planner.steps_in_flight < self.depth and (messages := self.planner.plan()):
            self._sent += messages

    def answer(self):
        """Returns whether a step was in flight."""
        while self._sent:
            response = self._run(self._sent.popleft())
            self._answered = self.kept.call_id
            if response.HasField("result"):
                self.results.append(response.result)
                self.planner.apply(response.result)
                return True
        return False

    def run(self, steps=1000):
        for _ in range(steps):
            self.send()
            if not self.answer():
                return

    def kill(self, ran=0, keeps=True, fault=None):
        """After that many of the unanswered requests have run."""
        for message in list(self._sent)[:ran]:
            self._run(message)
        self._sent.clear()
        self.planner.interrupt(fault and StepringError(None, fault))
        if keeps:
            counts = self.kept.survey(self._answered, self.backend)
            self._start_runner()
            self.planner.reclaim(as_kept(counts))
        else:
            self._start_cold()
            self.planner.reclaim(pb.KeptKv(why_not="a device error"))

    def reopen(self, info):
        self._sent.clear()
        self.planner.adopt(info)
        self._start_cold()

    def _start_cold(self):
        first = make_runner(self.planner.info, self.planner.info.overlap)
        self.backend, self._mover = first._backend, first._mover
        self.kept = KeptKv(self.planner.info.kv, Store(), has_blocks=False)
        with self.kept.starting_with(KvCounts()):
            self._answered = self.kept.call_id = 1
        self._start_runner()

    def _start_runner(self):
        self._runner = Runner(self.backend, self._mover, self.planner.info.kv, written=self.kept)

    def _run(self, message):
        self.kept.call_id += 1
        response = self._runner.run(pb.RunRequest(**{type(message).__name__.lower(): message}))
        assert not response.HasField("error")
        assert not response.result.refused
        return response


class Outputs(list):
    @property
    def tokens(self):
        assert all(isinstance(part, Output) for part in self), self
        return [token for part in self for token in part.token_ids]
