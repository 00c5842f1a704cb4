"""Clients that stream the same requests over and over, as through a load balancer."""

import asyncio
import json
import re
import threading
from contextlib import contextmanager, suppress

from tests.stepring.gateway.support import NAME

TIMEOUT = 240


def requests(count, tokens):
    """Every other one is greedy, and the rest are seeded."""
    common = {"model": NAME, "max_tokens": tokens, "stream": True, "ignore_eos": True}
    return [
        common | {"prompt": f"stream {at}", "temperature": at % 2, "seed": at}
        for at in range(count)
    ]


class Client:
    """It keeps its connection, and retries nothing but a connection that is refused."""

    def __init__(self, gateways, turn):
        self._gateways, self._turn = gateways, turn
        self._reader = self._writer = None

    def close(self):
        if self._writer:
            self._writer.close()
        self._reader = self._writer = None

    async def text(self, request):
        if not self._writer:
            await self._connect()
        body = json.dumps(request).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
        self._writer.write(head % len(body) + body)
        headers = await self._reader.readuntil(b"\r\n\r\n")
        if not headers.startswith(b"HTTP/1.1 200"):
            raise ConnectionError(headers + await self._reader.read(2000))
        *events, last = re.findall(
            rb"data: (.*)\n\n", await self._reader.readuntil(b"\r\n0\r\n\r\n")
        )
        if last != b"[DONE]":
            raise ConnectionError(last)
        if b"connection: close" in headers.lower():
            self.close()
        return "".join(json.loads(each)["choices"][0]["text"] for each in events)

    async def _connect(self):
        for _ in range(len(self._gateways)):
            self._turn += 1
            host, port = self._gateways[self._turn % len(self._gateways)].split(":")
            with suppress(ConnectionRefusedError):
                self._reader, self._writer = await asyncio.open_connection(host, port, limit=2**24)
                return
        raise ConnectionRefusedError("no gateway listens")


class Outcome:
    def __init__(self, count):
        self.texts = [[] for _ in range(count)]  # of each request, for each time that it was sent
        self.failures = []

    def changed(self, undisturbed):
        pairs = zip(self.texts, undisturbed.texts, strict=True)
        return sum(text != expected[0] for texts, expected in pairs for text in texts)


@contextmanager
def streaming(gateways, asked):
    """Sends each request at least once. The list of `gateways` may change meanwhile."""
    outcome, is_over = Outcome(len(asked)), threading.Event()

    async def repeat(index):
        client = Client(gateways, index)
        while True:
            try:
                text = await asyncio.wait_for(client.text(asked[index]), TIMEOUT)
                outcome.texts[index].append(text)
            except Exception as error:
                outcome.failures.append(repr(error))
                break
            if is_over.is_set():
                break
        client.close()

    async def run():
        await asyncio.gather(*map(repeat, range(len(asked))))

    (thread := threading.Thread(target=asyncio.run, args=[run()])).start()
    try:
        yield outcome
    finally:
        is_over.set()
        thread.join()
