"""A decode instance's links, and its pulls over them."""

import asyncio
from collections.abc import Callable, Sequence

from executor.address import Address
from executor.config.settings import Settings
from executor.dispatch.block_leases import check_table, invalid, require_role
from executor.dispatch.dp_group import DpGroup, serving
from executor.dispatch.lane import CallError, Outcomes
from executor.logs import log
from executor.tasks import Spawn
from executor.transfer.link import Link
from stepring.v1 import executor_pb2 as pb
from stepring.v1.peer_pb2 import ClaimRequest, Description, Offer
from stepring.v1.transfer_pb2 import PullItem, PullRequest, PullResult
from stepring.v1.worker_pb2 import Call, Fetch, Hosts, Locks, Reply

MAX_LINKS = 1024
MAX_PULLS = 16384
GREET_SECONDS = 10.0


class Decode:
    def __init__(
        self,
        groups: Sequence[DpGroup],
        info: pb.Info,
        facts: dict[str, str],
        hosts: Callable[[DpGroup], Hosts],
        settings: Settings,
        spawn: Spawn,
    ) -> None:
        self.links: dict[str, Link] = {}
        self.totals = pb.KvTransferStatus()
        self._groups = groups
        self._info = info
        self._facts = facts
        self._hosts = hosts
        self._settings = settings
        self._spawn = spawn
        self._clearings = 0
        self._entered: dict[int, tuple[int, asyncio.Future[Reply]]] = {}

    def link(self, peer: str) -> pb.LinkStatus:
        require_role(self._info, pb.ROLE_DECODE, "link to a peer")
        if link := self.links.get(peer):
            link.retry()
            return link.status
        try:
            address = Address.parse(peer)
        except ValueError as error:
            raise invalid("peer", str(error)) from None
        if not (address.is_local or self._settings.tls or self._settings.insecure):
            raise CallError(
                pb.CODE_FAILED_PRECONDITION,
                f"this instance would take KV from anyone who answers at {peer}; start it with "
                "--tls-cert, --tls-key and --tls-ca, or with --insecure on a trusted network",
            )
        self._make_room()
        self.links[peer] = link = Link(peer, self._settings, self._facts, self._greet)
        self._spawn(link.run())
        return link.status

    def unlink(self, peer: str) -> None:
        if peer not in self.links:
            raise CallError(pb.CODE_NOT_FOUND, f"there is no link to {peer}")
        self.links.pop(peer).close()

    def clear(self) -> None:
        """Fails the pulls that wait for their turn. The workers end those that have begun."""
        self._clearings += 1

    async def pull(self, request: PullRequest) -> list[PullResult]:
        if request.dp_group >= len(self._groups):
            raise invalid("dp_group", f"is out of range: there are {len(self._groups)}")
        if len(request.items) > (most := self._info.limits.max_step_sequences):
            message = f"items: {len(request.items)} is over max_step_sequences, {most}"
            raise CallError(pb.CODE_RESOURCE_EXHAUSTED, message)
        group = self._groups[request.dp_group]
        # Tasks of their own, so that a caller that goes away leaves no rank unheard.
        tasks = [self._spawn(self._result(group, request.epoch, item)) for item in request.items]
        return [await asyncio.shield(task) for task in tasks]

    async def _result(self, group: DpGroup, epoch: pb.Epoch, item: PullItem) -> PullResult:
        group.pulls += 1
        try:
            size = await self._pull(group, epoch, item)
        except CallError as error:
            self.totals.pulls_failed += 1
            log.warning(f"a pull failed: {error}", peer=item.peer[:200], dp_group=group.number)
            return PullResult(error=error.as_proto())
        finally:
            group.pulls -= 1
        self.totals.pulls_ok += 1
        self.totals.bytes += size
        return PullResult(bytes=size)

    async def _pull(self, group: DpGroup, epoch: pb.Epoch, item: PullItem) -> int:
        link = self._check(group, item)
        group.require_epoch(epoch)
        pulled = group.leases.pulled
        try:
            return await self._copy(group, epoch, item, link)
        except CallError:
            pulled.void(item.block_ids)  # also if it never began, or they would pass for its KV
            raise

    async def _copy(self, group: DpGroup, epoch: pb.Epoch, item: PullItem, link: Link) -> int:
        seconds, clearings = self._settings.kv_pull_timeout, self._clearings
        async with link.turn():
            await self._enter(group, epoch)
            peer = await link.claim(
                ClaimRequest(
                    handle=item.handle,
                    tokens=item.end_token,
                    adapter_digest=item.adapter_digest,
                    seconds=seconds,
                )
            )
            if self._clearings != clearings:
                raise CallError(pb.CODE_ABORTED, "clear-transfers ended the pull")
            group.require_epoch(epoch)
            fetch = Fetch(
                epoch=epoch.number,
                handle=item.handle,
                start_token=item.start_token,
                end_token=item.end_token,
                block_ids=item.block_ids,
            )
            tokens = item.end_token - item.start_token
            with group.leases.pulled.writing(fetch.block_ids, tokens, self._info.kv.block_size):
                size = await self._fetch(group, peer.offers[0], fetch, seconds)
                group.require_epoch(epoch)
            await link.settle(item.handle)
        return size

    def _check(self, group: DpGroup, item: PullItem) -> Link:
        require_role(self._info, pb.ROLE_DECODE, "pull KV")
        if group.pulls > MAX_PULLS:
            raise CallError(pb.CODE_RESOURCE_EXHAUSTED, f"{MAX_PULLS} pulls are waiting already")
        if not item.handle:
            raise invalid("handle", "is empty")
        if item.start_token % self._info.kv.block_size or item.start_token > item.end_token:
            raise invalid("start_token", "must be a multiple of the block size, up to end_token")
        check_table(list(item.block_ids), item.end_token - item.start_token, self._info.kv)
        if item.peer not in self.links:
            message = f"there is no link to {item.peer}; add one with `stepring link add`"
            raise CallError(pb.CODE_FAILED_PRECONDITION, message)
        return self.links[item.peer]

    async def _enter(self, group: DpGroup, epoch: pb.Epoch) -> None:
        """Before an epoch's first pull, the ranks must be past the last epoch's steps."""
        group.require_epoch(epoch)
        if self._entered.get(group.number, (None,))[0] != epoch.number:
            self._entered[group.number] = epoch.number, group.leases.submit(Locks())
        await self._entered[group.number][1]

    async def _greet(self, peer: Description) -> None:
        for group in serving(self._groups):
            for offer in peer.offers:
                group.require_healthy()
                await self._fetch(group, offer, Fetch(), GREET_SECONDS)

    async def _fetch(self, group: DpGroup, offer: Offer, fetch: Fetch, seconds: float) -> int:
        """Returns or raises only when every rank has answered, or the epoch has ended."""
        mesh = group.mesh
        fetch.group, fetch.seconds = mesh.dp_groups.index(group.number), seconds
        fetch.offer.CopyFrom(offer)
        fetch.hosts.CopyFrom(self._hosts(group))
        call = Call(fetch=fetch)
        # Each rank keeps the deadline itself, so one that misses it is stuck, and may yet write.
        outcomes = await mesh.transfer.poll(call, seconds + self._settings.step_timeout)
        for outcome in outcomes.values():
            if isinstance(outcome, CallError) and outcome.code == pb.CODE_DEADLINE_EXCEEDED:
                mesh.on_step_error(outcome, call)
        return _merged(outcomes)

    def _make_room(self) -> None:
        if len(self.links) >= MAX_LINKS:
            failed = (p for p, k in self.links.items() if k.status.state == pb.LINK_STATE_FAILED)
            if (peer := next(failed, None)) is None:
                raise CallError(pb.CODE_RESOURCE_EXHAUSTED, f"there are {MAX_LINKS} links already")
            self.unlink(peer)


def _merged(outcomes: Outcomes) -> int:
    """The sum of the ranks' bytes. Raises the lowest rank's error."""
    size = 0
    for rank, outcome in sorted(outcomes.items()):
        if isinstance(outcome, CallError):
            raise outcome
        if outcome.fetched.HasField("error"):
            error = outcome.fetched.error
            raise CallError(error.code, f"rank {rank}: {error.message}", [rank])
        size += outcome.fetched.bytes
    return size
