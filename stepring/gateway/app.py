"""The routes."""

import asyncio
import hmac
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import grpc
from fastapi import FastAPI, Request
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from stepring import StepringError
from stepring.gateway.body import Bodies, Body
from stepring.gateway.codecs import Codecs
from stepring.gateway.exchange import Exchange
from stepring.gateway.fields import RequestBody, refused
from stepring.gateway.generation import Generation, Shared
from stepring.gateway.http import error_response, send_json, while_connected
from stepring.gateway.input_threads import InputThreads
from stepring.gateway.metrics import CONTENT_TYPE, Metrics
from stepring.gateway.names import ModelCard
from stepring.gateway.pacing import let_threads_in
from stepring.gateway.protocol import ChatCompletionRequest, CompletionRequest, GenerationRequest
from stepring.gateway.routing import Router
from stepring.gateway.tokenizing import DetokenizeRequest, TokenizeRequest, TokenizerRequest
from stepring.gateway.watching import Watching

Asked = TypeVar("Asked", bound=RequestBody)
Answer = Callable[[Send], Awaitable[None]]
Code = grpc.StatusCode
MAX_REQUESTS = 1024
MAX_BODY_BYTES = 4 << 20
PARSED_ON_THE_LOOP_BYTES = 8 << 10


def create_app(
    router: Router,
    *,
    api_key: str | None = None,
    max_requests: int = MAX_REQUESTS,
    max_body_bytes: int = MAX_BODY_BYTES,
    trust_remote_code: bool = False,
    chat_template: str = "",
    metric_labels: Mapping[str, str] | None = None,
    returns_request_id: bool = True,
) -> FastAPI:
    if api_key == "":
        raise ValueError("the API key is empty; set one, or unset it to serve without")
    if not isinstance(api_key, str | None):
        raise ValueError("the API key must be text; in YAML, put it in quotes")
    if not all(type(each) is int and each > 0 for each in (max_requests, max_body_bytes)):
        raise ValueError("max_requests and max_body_bytes must be whole numbers from 1")
    codecs = Codecs(router, trust_remote_code, chat_template)
    metrics = Metrics(router, max_requests, metric_labels or {})
    routes = Routes(router, codecs, metrics, api_key, max_requests, max_body_bytes)
    let_threads_in()
    app = FastAPI(openapi_url=None)
    app.state.routes = routes
    app.add_route("/health", routes.health)
    app.add_route("/live", routes.live)
    app.add_route("/metrics", routes.scrape)
    app.add_route("/v1/models", routes.models)
    app.add_route("/v1/models/{name:path}", routes.model)
    for path, endpoint in (
        ("/v1/completions", GenerationEndpoint(routes, CompletionRequest)),
        ("/v1/chat/completions", GenerationEndpoint(routes, ChatCompletionRequest)),
        ("/tokenize", TokenizerEndpoint(routes, TokenizeRequest)),
        ("/detokenize", TokenizerEndpoint(routes, DetokenizeRequest)),
    ):
        app.router.routes.append(Route(path, endpoint, methods=["POST"]))
    for kind in (StepringError, HTTPException):
        app.add_exception_handler(kind, _handle_error)
    app.add_middleware(Watching, app.router.routes, metrics, returns_request_id)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    Exchange.of(request.scope).fail(error)
    return error_response(error)


class Routes:
    def __init__(
        self,
        router: Router,
        codecs: Codecs,
        metrics: Metrics,
        api_key: str | None,
        max_requests: int,
        max_body_bytes: int,
    ) -> None:
        self.router = router
        self.codecs = codecs
        self.metrics = metrics
        self.bodies = Bodies(max_body_bytes)
        self.threads = InputThreads()
        self.shared = Shared(router, metrics, self.until_given_up)
        self.is_stopping = False
        self._api_key = api_key
        self._max_requests = max_requests
        self._requests = 0
        self._running: set[asyncio.Timeout] = set()
        self._deadline: float | None = None
        self._started = int(time.time())

    async def health(self, _: Request) -> Response:
        if self.is_stopping:
            raise StepringError(Code.UNAVAILABLE, "the gateway is stopping")
        if not await self.router.is_healthy():
            raise StepringError(Code.UNAVAILABLE, "no instance is up")
        counts = {"requests": self._requests}
        if self.router.has_prefills:
            counts["prefill_fallbacks"] = self.router.prefill_fallbacks
        return JSONResponse({"status": "ok", **counts})

    async def live(self, _: Request) -> Response:
        """It asks no daemon, since restarting a gateway mends none."""
        return JSONResponse({"status": "ok"})

    async def scrape(self, request: Request) -> Response:
        self.authorize(request)
        self.metrics.places_taken = self._requests
        return Response(generate_latest(self.metrics), media_type=CONTENT_TYPE)

    async def models(self, request: Request) -> Response:
        self.authorize(request)
        await self.router.refresh()
        cards = self.router.cards.values()
        return JSONResponse({"object": "list", "data": [self._describe(card) for card in cards]})

    async def model(self, request: Request) -> Response:
        self.authorize(request)
        await self.router.refresh()
        return JSONResponse(self._describe(await self.router.find(request.path_params["name"])))

    def authorize(self, request: Request) -> None:
        if self._api_key:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "the API key is missing or wrong; send `Authorization: Bearer KEY`"
                raise StepringError(Code.UNAUTHENTICATED, message)

    @contextmanager
    def admitted(self, count: int, held: int = 0) -> Iterator[None]:
        """Takes `count` places in the queue, of which the caller has `held` already."""
        if count > self._max_requests:
            raise refused("n", f"{count} choices are over the limit of {self._max_requests}")
        if self._requests + count - held > self._max_requests:
            message = f"the queue is full, at {self._max_requests} requests; try again shortly"
            raise StepringError(Code.RESOURCE_EXHAUSTED, message)
        self._requests += count - held
        try:
            yield
        finally:
            self._requests -= count - held

    def give_up(self) -> None:
        self._deadline = 0
        for running in self._running:
            running.reschedule(self._deadline)

    @asynccontextmanager
    async def until_given_up(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout_at(self._deadline) as running:
                self._running.add(running)
                yield
        except TimeoutError:
            raise StepringError(Code.UNAVAILABLE, "the gateway is stopping") from None
        finally:
            self._running.discard(running)

    def _describe(self, card: ModelCard) -> dict[str, object]:
        return {
            "id": card.name,
            "object": "model",
            "created": self._started,
            "owned_by": "stepring",
            "root": card.base,
            "parent": None if card.name == card.base else card.base,
            "max_model_len": card.max_model_len,
        }


@dataclass(frozen=True)
class Endpoint(ABC, Generic[Asked]):
    """Plain ASGI, so that one scope holds a request's place and its jobs until its last byte."""

    routes: Routes
    shape: type[Asked]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        self.routes.authorize(request)
        with suppress(ClientDisconnect), ExitStack() as held:
            held.enter_context(self.routes.admitted(1))
            body = held.enter_context(self.routes.bodies.new())
            async with self.routes.until_given_up():
                await body.read(request)
            await while_connected(request, self._answer(body, held, scope, send))

    async def _answer(self, body: Body, held: ExitStack, scope: Scope, send: Send) -> None:
        try:
            async with self.routes.until_given_up():
                answer = await self._prepare(body, held, scope)
        except BaseException as error:
            # They hold the parsed body, in a cycle that the collector may leave for a long time.
            traceback.clear_frames(error.__traceback__)
            raise
        body.discard()
        await answer(send)

    @abstractmethod
    async def _prepare(self, body: Body, held: ExitStack, scope: Scope) -> Answer:
        """What it gives holds on to nothing of the body."""

    async def _parse(self, data: bytearray) -> Asked:
        cards = self.routes.router.cards.values()
        parse = partial(self.shape.parse, data, max((c.max_model_len for c in cards), default=None))
        if len(data) > PARSED_ON_THE_LOOP_BYTES:
            return await self.routes.threads.parse(parse, len(data))
        await self.routes.shared.starts.turn()
        return parse()


class GenerationEndpoint(Endpoint[GenerationRequest]):
    async def _prepare(self, body: Body, held: ExitStack, scope: Scope) -> Answer:
        routes = self.routes
        asked = await self._parse(body.data)
        held.enter_context(routes.admitted(asked.choices, held=1))
        if known := routes.router.cards.get(asked.model):
            Exchange.of(scope).model = known.name
            held.enter_context(routes.metrics.open_for(known, asked.choices))
        codec = await routes.codecs.of(asked.model)
        asked.take_defaults(codec.defaults)
        card = await routes.router.find(asked.model)
        Exchange.of(scope).model = card.name
        plan = await routes.threads.run(partial(asked.plan, codec, card), len(body.data))
        await routes.shared.starts.turn()
        return Generation(routes.shared, plan, scope).answer


class TokenizerEndpoint(Endpoint[TokenizerRequest]):
    async def _prepare(self, body: Body, held: ExitStack, scope: Scope) -> Answer:
        routes = self.routes
        asked = await self._parse(body.data)
        name = await routes.router.only_model() if asked.model is None else asked.model
        codec, card = await routes.codecs.of(name), await routes.router.find(name)
        Exchange.of(scope).model = card.name
        fragments = await routes.threads.run(partial(asked.answer, codec, card), len(body.data))
        return partial(send_json, fragments=fragments, pacer=routes.shared.whole_answers)
