"""Gives each request an id, a line in the log, and its count."""

import logging
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from http import HTTPMethod

from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stepring.gateway.exchange import ID_HEADER, Exchange
from stepring.gateway.http import error_response
from stepring.gateway.metrics import Metrics

# They come every few seconds, and would drown out the requests.
PROBES = ("/health", "/live", "/metrics")

log = logging.getLogger("stepring.requests")


@dataclass(frozen=True)
class Watching:
    """ASGI middleware. A client chooses the path and the method, so neither is noted as it came."""

    app: ASGIApp
    routes: Sequence[BaseRoute]
    metrics: Metrics
    returns_id: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        exchange, route = Exchange.begin(scope), self._route_of(scope)
        id_headers = [(ID_HEADER, exchange.id.encode())] if self.returns_id else []

        def watched(message: Message) -> Awaitable[None]:
            if message.get("more_body"):
                return send(message)
            if message["type"] == "http.response.start":
                exchange.sent_status = message["status"]
                return send({**message, "headers": [*message.get("headers", ()), *id_headers]})
            exchange.is_complete = True
            return send(message)

        try:
            await self.app(scope, receive, watched)
        except Exception as error:
            exchange.fail(error)
            if not exchange.sent_status:
                await error_response(error)(scope, receive, watched)
            # The server logs it, and the error's own message may quote the request.
            bare = RuntimeError(f"request {exchange.id} raised {exchange.error}")
            raise bare.with_traceback(error.__traceback__) from None
        finally:
            self._note(exchange, route, scope)

    def _route_of(self, scope: Scope) -> str:
        matching = (each for each in self.routes if each.matches(scope)[0] != Match.NONE)
        return str(getattr(next(matching, None), "path_format", "none"))

    def _note(self, exchange: Exchange, route: str, scope: Scope) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
        status, level = exchange.status, logging.DEBUG
        if route not in PROBES:
            self.metrics.count_request(method, route, exchange.sent_status or status, status)
            level = logging.WARNING if status >= 500 else logging.INFO
        if log.isEnabledFor(level):
            fields = {"request_id": exchange.id, "method": method, "route": route, "status": status}
            if client := scope.get("client"):
                fields["client"] = client[0]
            log.log(level, "request", extra={"fields": fields | exchange.fields()})
