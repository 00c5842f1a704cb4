"""Each model's tokenizer and chat template, as its daemon has them since its last start."""

import asyncio
import logging
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import grpc

from stepring import StepringError, TextCodec
from stepring.chat_template import with_template
from stepring.gateway.routing import MAX_MOVES, Router, Upstream
from stepring.v1 import executor_pb2 as pb

log = logging.getLogger("stepring")


@dataclass(frozen=True)
class _Fetched:
    boot_id: int
    files: pb.Tokenizer
    codec: TextCodec


class Codecs:
    def __init__(self, router: Router, trust_remote_code: bool, chat_template: str) -> None:
        """The `chat_template`, unless it is empty, takes the place of every model's own."""
        self._chat_template = chat_template
        self._load = partial(TextCodec, trust_remote_code=trust_remote_code)
        self._router = router
        self._by_base: dict[str, _Fetched] = {}
        self._fetching = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def of(self, name: str) -> TextCodec:
        """Waits for a target, since one that is down may come back with other files."""
        for _ in range(MAX_MOVES):
            target = await self._router.wait_for_target(name)
            try:
                return await self._from(target, name)
            except StepringError as error:
                if error.code != grpc.StatusCode.UNAVAILABLE:
                    raise
                await target.refresh()  # it has just gone
        return await self._from(await self._router.wait_for_target(name), name)

    async def _from(self, target: Upstream, name: str) -> TextCodec:
        card = target.cards[name]
        async with self._fetching[card.base]:
            known = self._by_base.get(card.base)
            if known and known.boot_id == card.boot_id:
                return known.codec
            files = with_template(await target.tokenizer(), self._chat_template)
            if self._chat_template and self._by_base and not known:
                log.warning("--chat-template holds for every model, and so for %s too", card.base)
            if known and known.files == files:
                codec = known.codec
            else:
                codec = await asyncio.to_thread(self._load, files)
            self._by_base[card.base] = _Fetched(card.boot_id, files, codec)
            return codec
