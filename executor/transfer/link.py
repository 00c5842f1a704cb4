"""A decode instance's link to one prefill peer, which it keeps trying and checking."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc

from executor.address import Address
from executor.config.settings import Settings
from executor.dispatch.lane import CallError
from executor.logs import log
from executor.transfer.compatibility import require_same
from stepring.channel import async_channel
from stepring.errors import explain
from stepring.v1 import executor_pb2 as pb
from stepring.v1.peer_pb2 import ClaimRequest, DescribeRequest, Description, SettleRequest
from stepring.v1.peer_pb2_grpc import KvPeerStub

CHECK_SECONDS = 1.0
RETRY_SECONDS = 0.25
CALL_TIMEOUT = 10.0
PULLS_AT_ONCE = 4


class Link:
    def __init__(
        self,
        peer: str,
        settings: Settings,
        facts: dict[str, str],
        greet: Callable[[Description], Awaitable[None]],
    ) -> None:
        """`greet` has every rank of this instance try the way to its sources."""
        self.status = pb.LinkStatus(peer=peer, state=pb.LINK_STATE_WAITING)
        self._address = Address.parse(peer)
        self._settings = settings
        self._facts = facts
        self._greet = greet
        self._channel = async_channel(str(self._address), settings.tls)
        self._stub: Any = KvPeerStub(self._channel)
        self._turns = asyncio.Semaphore(PULLS_AT_ONCE)
        self._pulls = 0
        self._timeouts = 0
        self._greeted: Description | None = None
        self._down_since = time.monotonic()
        self._nudged = asyncio.Event()
        self._closed = False

    async def run(self) -> None:
        """Until it is closed and its pulls have ended."""
        async with self._channel:
            while self._pulls or not self._closed:
                self._nudged.clear()
                await self._check()
                pause = RETRY_SECONDS if self._is(pb.LINK_STATE_WAITING) else CHECK_SECONDS
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._nudged.wait(), pause)

    def close(self) -> None:
        self._closed = True
        self._nudged.set()

    def retry(self) -> None:
        if self._is(pb.LINK_STATE_FAILED):
            self._down_since = time.monotonic()
            self._move(pb.LINK_STATE_WAITING)
            self._nudged.set()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Pulls behind one that timed out fail at once, rather than wait that long each."""
        timeouts = self._timeouts
        self._pulls += 1
        try:
            async with self._turns:
                if self._timeouts != timeouts:
                    message = "an earlier pull from this peer timed out while this one waited"
                    raise CallError(pb.CODE_UNAVAILABLE, message)
                try:
                    yield
                except CallError as error:
                    self._timeouts += error.code == pb.CODE_DEADLINE_EXCEEDED
                    if error.ranks and error.code in (
                        pb.CODE_DEADLINE_EXCEEDED,
                        pb.CODE_UNAVAILABLE,
                    ):
                        self._greeted = None  # so that the next check tries the ranks again
                    raise
        finally:
            self._pulls -= 1

    async def claim(self, claim: ClaimRequest) -> Description:
        """Goes by what the peer says now, since the link's state can be a second old."""
        timeout = min(CALL_TIMEOUT, self._settings.kv_pull_timeout)
        return self._accepted(await self._call(self._stub.Claim, claim, timeout))

    async def settle(self, handle: str) -> None:
        # If it is lost, the lease expires or is released.
        with suppress(CallError):
            await self._call(self._stub.Settle, SettleRequest(handle=handle), CALL_TIMEOUT)

    async def _check(self) -> None:
        try:
            peer = self._accepted(
                await self._call(self._stub.Describe, DescribeRequest(), CALL_TIMEOUT)
            )
            if peer != self._greeted:
                if not self._is(pb.LINK_STATE_FAILED):
                    self._move(pb.LINK_STATE_RUNNING)
                await self._greet(peer)
            self._greeted, self._down_since = peer, time.monotonic()
            self._move(pb.LINK_STATE_LINKED)
        except CallError as error:
            self._greeted = None
            late = time.monotonic() > self._down_since + self._settings.kv_link_timeout
            refused = error.code == pb.CODE_FAILED_PRECONDITION
            self._move(pb.LINK_STATE_FAILED if late or refused else pb.LINK_STATE_WAITING, error)

    def _accepted(self, peer: Description) -> Description:
        require_same(self._facts, peer.facts)
        for offer in peer.offers:
            for source in offer.sources:
                source.host = source.host or self._address.host or "127.0.0.1"
                source.tls_name = self._address.name if source.host == self._address.host else ""
        return peer

    async def _call(self, method: Any, request: object, timeout: float) -> Any:
        try:
            return await method(request, timeout=timeout)
        except grpc.RpcError as error:
            code, why = pb.Code.ValueType(error.code().value[0]), explain(error)
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                code, why = pb.CODE_FAILED_PRECONDITION, "it is not a stepring daemon"
            known = code if code in pb.Code.values() else pb.CODE_UNAVAILABLE
            raise CallError(known, f"{self.status.peer}: {why}") from None

    def _is(self, state: pb.LinkState.ValueType) -> bool:
        return self.status.state == state

    def _move(self, state: pb.LinkState.ValueType, error: CallError | None = None) -> None:
        peer = self.status.peer
        if state == pb.LINK_STATE_LINKED and not self._is(state):
            log.info("linked", peer=peer)
        elif error and (
            self._is(pb.LINK_STATE_LINKED) or pb.LINK_STATE_FAILED == state != self.status.state
        ):
            log.warning(f"a link is down: {error}", peer=peer)
        self.status = pb.LinkStatus(
            peer=peer, state=state, error=error.as_proto() if error else None
        )
