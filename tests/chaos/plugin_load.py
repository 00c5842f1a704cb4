"""The users of `vllm serve`, which schedules through the plug-in."""

import json
import os
import queue
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil

from tests.chaos.errors import Broken
from tests.chaos.load import Load
from tests.integration.vllm_plugin_support import Server

STREAMS = 32
LOST_BLOCK = "KV that the daemon does not have"


class PluginLoad(Load):
    def __init__(self, address, folder, model, random):
        super().__init__(random)
        self._server = Server(folder, model, address)
        self._streams = ThreadPoolExecutor(STREAMS)
        self._messages = queue.SimpleQueue()

    @property
    def process(self):
        """The one that holds the lease."""
        children = psutil.Process(self._server.process.pid).children()
        return next(each for each in children if "EngineCore" in " ".join(each.cmdline()))

    def start(self):
        self._server.start()

    def wait_ready(self):
        self._server.wait_ready()

    def stop(self, timeout):
        self._server.process.terminate()
        return self._server.process.wait(timeout)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._server.process.pid, signal.SIGKILL)
        self._server.process.wait(15)
        self._streams.shutdown(cancel_futures=True)
        self._server.http.close()

    def ask_for_blocks(self):
        if LOST_BLOCK in self._server.log:
            raise Broken(f"vLLM has counted on {LOST_BLOCK}")
        metrics = self._server.http.get("/metrics").text
        self.blocks_in_use = float(re.search(r"(?m)^vllm:kv_cache_usage_perc\S* (.*)", metrics)[1])

    def _receive(self, timeout):
        if (code := self._server.process.poll()) is not None:
            raise Broken(f"vLLM exited by itself, with code {code}")
        with suppress(queue.Empty):
            return [self._messages.get(timeout=timeout)]
        return []

    def _send_job(self, number):
        self._streams.submit(self._stream, number, self.jobs[number].request)

    def _stream(self, number, request):
        body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "stream": True}
        body |= request.sampling | {"prompt": request.prompt}
        if grammar := body.pop("grammar", None):
            body["structured_outputs"] = grammar
        try:
            with self._server.http.stream("POST", "/v1/completions", json=body) as response:
                for line in filter(None, response.iter_lines()):
                    chunk = json.loads(line.removeprefix("data: "))
                    (choice,) = chunk.get("choices", [{"finish_reason": "error"}])
                    if (reason := choice["finish_reason"]) not in (None, "stop", "length"):
                        raise Broken(line)
                    output = {"tokens": choice["token_ids"], "finished": bool(reason)}
                    self._messages.put({"number": number} | output)
                    if reason:
                        return
            raise Broken("its stream ended")
        except (Broken, httpx.HTTPError, ValueError, KeyError) as error:
            self._messages.put({"error": repr(error)})
