"""The deployments in front of the replicas. Subclass them, and name the subclass in the args."""

import asyncio
import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.types import Receive, Scope, Send

from stepring import Handover, Output
from stepring.gateway.app import MAX_BODY_BYTES, MAX_REQUESTS, create_app
from stepring.gateway.routing import Job, Router
from stepring.ray.config import LLMConfig, Options
from stepring.ray.new_replicas import follow, follow_through
from stepring.ray.remote import TARGET_TIMEOUT, Description, Remote, answering
from stepring.v1 import executor_pb2 as pb


class Ingress:
    """The gateway's routes. `api` is the FastAPI application, for a subclass to add to."""

    def __init__(
        self,
        llm_deployments: Sequence[DeploymentHandle],
        api_key: str | None = None,
        max_requests: int = MAX_REQUESTS,
        max_body_bytes: int = MAX_BODY_BYTES,
    ) -> None:
        remotes = [Remote(handle) for handle in llm_deployments]
        # A single one may be a proxy.
        following = follow_through(*remotes) if len(remotes) == 1 else follow(remotes)
        self._following = asyncio.create_task(following)
        self.api = create_app(
            Router(remotes, wait=TARGET_TIMEOUT),
            api_key=os.environ.get("STEPRING_API_KEY") if api_key is None else api_key,
            max_requests=max_requests,
            max_body_bytes=max_body_bytes,
            # A scrape reaches any one of them.
            metric_labels={"replica": serve.get_replica_context().replica_tag},
            returns_request_id=False,  # Ray's proxy does
        )

    @classmethod
    def get_deployment_options(cls, llm_configs: Sequence[LLMConfig]) -> Options:
        # Above the gateway's own bound, so that a client past it gets 429 and does not wait.
        return {"max_ongoing_requests": 2 * MAX_REQUESTS, "ray_actor_options": {"num_cpus": 0}}


def ingress_app() -> Starlette:
    """Ray wants the application before it lets anyone at the `Ingress` that has it."""

    async def forward(scope: Scope, receive: Receive, send: Send) -> None:
        await serve.get_replica_context().servable_object.api(scope, receive, send)

    return Starlette(routes=[Mount("", forward)])


class PDProxy:
    """Sends each request to a prefill replica and then to a decode replica, which pulls the KV."""

    async def __init__(  # type: ignore[misc]
        self, prefill_server: DeploymentHandle, decode_server: DeploymentHandle
    ) -> None:
        prefill, self._decode = Remote(prefill_server), Remote(decode_server)
        prefill.watch_until_up()
        self._following = asyncio.create_task(follow([prefill, self._decode]))
        self._router = Router([self._decode], [prefill], TARGET_TIMEOUT)

    @classmethod
    def get_deployment_options(cls, prefill_config: LLMConfig, decode_config: LLMConfig) -> Options:
        return {"max_ongoing_requests": 2 * MAX_REQUESTS, "ray_actor_options": {"num_cpus": 0}}

    def route(self, job: Job) -> AsyncGenerator[Output, None]:
        """Every request passes through here, for a subclass to watch or change."""
        return self._router.generate(job)

    async def describe(self) -> Description:
        await self._router.refresh()
        return self._router.is_up, self._router.cards

    async def tokenizer(self) -> pb.Tokenizer:
        return await self._decode.tokenizer()

    async def generate(self, job: Job, _: Handover | None) -> AsyncGenerator[object, None]:
        async with aclosing(answering(self.route(job))) as items:
            async for item in items:
                yield item
