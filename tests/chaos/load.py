"""The users: they keep requests open through a scheduler, and check every token."""

import itertools
import json
import os
import select
import subprocess
import sys
import time
from contextlib import suppress

from tests.chaos.errors import Broken
from tests.chaos.workload import WEIGHTS, Answer, are_close

# How many users come during an outage, and how often. Or the groups that serve on take all the CPU.
TRICKLE, TRICKLE_SECONDS = 2, 0.4


class Job:
    def __init__(self, request, weights):
        self.request = request
        self.weights = set(weights)  # any one of which may give all of its answer
        self.answer = Answer()

    def add(self, tokens, finished, prompt_logprobs=()):
        request, answer = self.request, self.answer
        answer.tokens += tokens
        answer.prompt_logprobs += prompt_logprobs
        count, before = len(answer.tokens), sorted(self.weights)
        self.weights = set(filter(self._could_be_from, before))
        if not self.weights:
            raise Broken(f"{answer} differs from the undisturbed run on {before} of {request}")
        stopped = any(token in request.sampling["stop_token_ids"] for token in answer.tokens[-1:])
        if finished != (stopped or count == request.sampling["max_tokens"]):
            raise Broken(f"{'an' if finished else 'no'} end came after {count} tokens of {request}")
        if finished:
            request.expected.setdefault(min(self.weights), answer)

    def _could_be_from(self, weights):
        expected, answer = self.request.expected.get(weights), self.answer
        return expected is None or (
            answer.tokens == expected.tokens[: len(answer.tokens)]
            and are_close(answer.prompt_logprobs, expected.prompt_logprobs)
        )


class Load:
    """A subclass has the scheduler: its `process`, `start`, `stop`, `kill` and `ask_for_blocks`."""

    def __init__(self, random):
        self.jobs = {}  # the open ones
        self.requests = []  # to draw from
        self.growing_requests = []
        self.weights = {WEIGHTS[0]}  # that a new job may get
        self.concurrency = 0
        self.trickles = False
        self.finished = self.tokens = 0
        self.blocks_in_use = None
        self._random = random
        self._numbers = itertools.count()
        self._filled_at = 0

    def submit(self, request):
        self.jobs[number := next(self._numbers)] = Job(request, self.weights)
        self._send_job(number)

    def allow(self, weights):
        """An update begins. Jobs that have tokens must finish on the weights that gave them."""
        self.weights.add(weights)
        for job in self.jobs.values():
            if not job.answer.tokens:
                job.weights.add(weights)

    def pump(self, timeout):
        if not self.trickles or time.monotonic() > self._filled_at + TRICKLE_SECONDS:
            self._filled_at = time.monotonic()
            room = self.concurrency - len(self.jobs)
            for _ in range(min(room, TRICKLE) if self.trickles else room):
                self.submit(self._random.choice(self.requests))
        for message in self._receive(timeout):
            self._hear(**message)

    def _hear(self, number=None, error=None, blocks_in_use=None, **output):
        if error:
            raise Broken(f"a request was lost: {error}")
        if number is None:
            self.blocks_in_use = blocks_in_use
            return
        self.jobs[number].add(**output)
        self.tokens += len(output["tokens"])
        if output["finished"]:
            self.finished += 1
            del self.jobs[number]


class ReferenceLoad(Load):
    """Through the reference scheduler, in a process of tests/chaos/frontend.py."""

    def __init__(self, addresses, log_file, random, popen):
        super().__init__(random)
        self._addresses, self._log_file, self._popen = addresses, log_file, popen

    def start(self, **chosen):
        """A scheduler, which takes over whatever the one before it left unfinished."""
        options = {
            "depth": self._random.randint(1, 3),
            "iterations": self._random.choice([1, 1, 4]),
            "max_step_tokens": self._random.choice([48, 256]),
            "reconnect_timeout": 600,
        } | chosen
        arguments = "tests.chaos.frontend", json.dumps(options), *self._addresses
        with self._log_file.open("a") as log:
            print("starting with", options, file=log, flush=True)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.process = self._popen([sys.executable, "-P", "-m", *arguments], bufsize=0, **pipes)
        self._unread = b""
        for number, job in self.jobs.items():
            if job.weights != self.weights or len(self.weights) > 1:
                # The update did not wait for a scheduler that had gone, so the user asks again.
                self.jobs[number] = Job(job.request, self.weights)
            self._send_job(number)

    def stop(self, timeout):
        self.process.stdin.close()
        return self.process.wait(timeout)

    def kill(self):
        end(self.process)

    def ask_for_blocks(self):
        self.blocks_in_use = None
        self._send({})

    def _receive(self, timeout):
        if not select.select([self.process.stdout], [], [], timeout)[0]:
            return []
        data = os.read(self.process.stdout.fileno(), 1 << 16)
        if not data:
            raise Broken(f"the scheduler exited by itself, with code {self.process.wait(15)}")
        *lines, self._unread = (self._unread + data).split(b"\n")
        return map(json.loads, lines)

    def _send_job(self, number):
        job = self.jobs[number]
        asked = {"prompt": job.request.prompt, "sampling": job.request.sampling}
        self._send({"number": number, "generated": job.answer.tokens} | asked)

    def _send(self, message):
        with suppress(BrokenPipeError):  # `pump` reports it
            self.process.stdin.write(json.dumps(message).encode() + b"\n")


def end(process):
    with process:
        process.kill()
