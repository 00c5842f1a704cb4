"""One pull on one rank. Its answer is its fence: once that is decided, it writes nothing more."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stepring.v1 import executor_pb2 as pb
from stepring.v1.peer_pb2 import Read, Span
from stepring.v1.worker_pb2 import Fetch, Fetched, Reply
from workers.transfer import reshard
from workers.transfer.endpoint import Endpoint
from workers.transfer.errors import TransferError
from workers.transfer.plan import Share, chunks, common_tokens, make_plan
from workers.transfer.side_stream import SideStream
from workers.transfer.transport import WINDOW

if TYPE_CHECKING:
    from workers.transfer.wire import Stream


class Pull:
    def __init__(self, fetch: Fetch, kv: pb.KvInfo, side_stream: SideStream) -> None:
        self.answer: Future[Reply] = Future()
        self._fetch = fetch
        self._sources = fetch.offer.sources
        self._kv = kv
        self._side_stream = side_stream
        self._fence = threading.Lock()
        self._ended = False
        self._bytes = 0
        late = f"the pull was not done in {fetch.seconds:g} s"
        self._deadline = threading.Timer(fetch.seconds, self.end, (pb.CODE_DEADLINE_EXCEEDED, late))
        self._deadline.start()

    def end(self, code: pb.Code.ValueType | None = None, message: str = "") -> None:
        """From any thread, and only the first counts. It waits for a write that has begun."""
        with self._fence:
            if self._ended:
                return
            self._ended = True
        self._deadline.cancel()
        error = pb.Error(code=code, message=message) if code else None
        self.answer.set_result(Reply(fetched=Fetched(error=error, bytes=self._bytes)))

    def run(self, endpoint: Endpoint, rank: int) -> None:
        try:
            shares = make_plan([source.kv for source in self._sources], self._kv, rank)
            wire = endpoint.wire(self._fetch.hosts)
            with ExitStack() as stack:
                streams = {
                    share: stack.enter_context(
                        wire.open(self._sources[share.source], self._fetch.seconds)
                    )
                    for share in shares
                }
                if self._fetch.handle:
                    self._copy(streams)
                else:
                    _ping(list(streams.values()))
        except TransferError as error:
            self.end(error.code, str(error))
        except Exception as error:
            self.end(pb.CODE_INTERNAL, f"{type(error).__name__}: {error}")
        self.end()

    def _copy(self, streams: dict[Share, "Stream"]) -> None:
        fetch, size = self._fetch, self._kv.block_size
        runs = list(
            chunks(range(fetch.start_token, fetch.end_token), self._sources[0].kv, self._kv)
        )
        for tokens in runs[:WINDOW]:
            self._request(streams, tokens)
        # A queued pass may use the blocks for their last owner. The wait is outside the fence, so
        # that a stuck pass cannot keep a pull from ending.
        self._side_stream.wait_for_passes()
        for index, tokens in enumerate(runs):
            first = (tokens.start - fetch.start_token) // size
            block_ids = fetch.block_ids[first : first + len(tokens[::size])]
            blocks = self._receive(streams, tokens, len(block_ids))
            for ahead in runs[index + WINDOW :][:1]:
                self._request(streams, ahead)
            with self._fence:
                if self._ended:
                    return
                self._side_stream.write_blocks(block_ids, blocks)

    def _request(self, streams: dict[Share, "Stream"], tokens: range) -> None:
        for share, stream, part in self._parts(streams, tokens):
            spans = {
                "tokens": _span(part),
                "layers": _span(share.layers),
                "heads": _span(share.heads),
            }
            stream.send(Read(handle=self._fetch.handle, whole_blocks=share.whole_blocks, **spans))

    def _receive(self, streams: dict[Share, "Stream"], tokens: range, count: int) -> Tensor:
        shape, blocks = (count, self._kv.layout.block_bytes), None
        for share, stream, part in self._parts(streams, tokens):
            piece = torch.frombuffer(stream.receive(), dtype=torch.uint8)
            self._bytes += len(piece)
            if share.whole_blocks and len(streams) == 1:
                return piece.view(shape)
            blocks = torch.zeros(shape, dtype=torch.uint8) if blocks is None else blocks
            if share.whole_blocks:
                places = reshard.pieces(blocks, self._kv, share.layers, share.heads)
                places.copy_(piece.view(places.shape))
            else:
                first = tokens.start // self._kv.block_size
                reshard.scatter(piece, blocks, self._kv, first, part, share.layers, share.heads)
        return torch.zeros(shape, dtype=torch.uint8) if blocks is None else blocks

    def _parts(
        self, streams: dict[Share, "Stream"], tokens: range
    ) -> Iterator[tuple[Share, "Stream", range]]:
        for share, stream in streams.items():
            theirs = self._sources[share.source].kv.layout
            part = tokens if share.whole_blocks else common_tokens(tokens, theirs, self._kv.layout)
            if part:
                yield share, stream, part


def _ping(streams: list["Stream"]) -> None:
    for stream in streams:
        stream.send(Read())
    for stream in streams:
        stream.receive()


def _span(items: range) -> Span:
    return Span(start=items.start, stop=items.stop, step=items.step)
