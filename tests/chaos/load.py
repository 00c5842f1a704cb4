"""The users: they keep requests open through a scheduler process, and check every token."""

import itertools
import json
import os
import select
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tests.chaos.errors import Broken
from tests.daemon import environment

if TYPE_CHECKING:
    from tests.chaos.workload import Request


@dataclass
class Job:
    request: "Request"
    tokens: list[int] = field(default_factory=list)

    def add(self, tokens, finished):
        self.tokens += tokens
        request, count = self.request, len(self.tokens)
        if request.expected is not None and self.tokens != request.expected[:count]:
            raise Broken(f"the tokens {self.tokens} differ from the undisturbed run of {request}")
        stopped = any(token in request.sampling["stop_token_ids"] for token in self.tokens[-1:])
        if finished != (stopped or count == request.sampling["max_tokens"]):
            raise Broken(f"{'an' if finished else 'no'} end came after {count} tokens of {request}")
        if finished:
            request.expected = self.tokens

    def remainder(self):
        """The prompt and the sampling that go on from here."""
        sampling = self.request.sampling
        if "frequency_penalty" in sampling:
            self.tokens = []  # it counts the output alone, so that must not become the prompt
        left = sampling["max_tokens"] - len(self.tokens)
        return self.request.prompt + self.tokens, sampling | {"max_tokens": left}


class Load:
    def __init__(self, addresses, log_file, random):
        self.jobs = {}  # the open ones
        self.requests = []  # to draw from
        self.concurrency = 0
        self.finished = self.tokens = 0
        self.blocks_in_use = None
        self.process = None
        self._addresses, self._log_file, self._random = addresses, log_file, random
        self._numbers = itertools.count()

    def start(self):
        """A scheduler, which takes over whatever the one before it left unfinished."""
        options = {
            "depth": self._random.randint(1, 3),
            "iterations": self._random.choice([1, 1, 4]),
            "max_step_tokens": self._random.choice([48, 256]),
            "reconnect_timeout": 600,
        }
        with self._log_file.open("a") as log:
            print("starting with", options, file=log, flush=True)
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "tests.chaos.frontend",
                    json.dumps(options),
                    *self._addresses,
                ],
                env=environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )
        self._unread = b""
        for number in self.jobs:
            self._send_job(number)

    def kill(self):
        end(self.process)

    def submit(self, request):
        self.jobs[number := next(self._numbers)] = Job(request)
        self._send_job(number)

    def ask_for_blocks(self):
        self.blocks_in_use = None
        self._send({})

    def pump(self, timeout):
        while len(self.jobs) < self.concurrency:
            self.submit(self._random.choice(self.requests))
        if select.select([self.process.stdout], [], [], timeout)[0]:
            data = os.read(self.process.stdout.fileno(), 1 << 16)
            if not data:
                raise Broken(f"the scheduler exited by itself, with code {self.process.wait(15)}")
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                self._hear(json.loads(line))

    def _hear(self, message):
        if "blocks_in_use" in message:
            self.blocks_in_use = message["blocks_in_use"]
        elif "error" in message:
            raise Broken(f"a request was lost: {message['error']}")
        else:
            self.jobs[message["number"]].add(message["tokens"], message["finished"])
            self.tokens += len(message["tokens"])
            if message["finished"]:
                self.finished += 1
                del self.jobs[message["number"]]

    def _send_job(self, number):
        prompt, sampling = self.jobs[number].remainder()
        self._send({"number": number, "prompt": prompt, "sampling": sampling})

    def _send(self, message):
        with suppress(BrokenPipeError):  # `pump` reports it
            self.process.stdin.write(json.dumps(message).encode() + b"\n")


def end(process):
    with process:
        process.kill()
