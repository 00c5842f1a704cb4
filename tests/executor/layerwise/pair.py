"""A real edge and cloud, and a tap between them that stands for the network."""

import asyncio
import threading
from contextlib import ExitStack, contextmanager

import grpc

from stepring.channel import CLIENT_OPTIONS, MAX_MESSAGE_BYTES
from stepring.v1.layerwise_pb2 import CloudMessage, EdgeMessage
from tests.daemon import free_address, run_daemon, run_nodes, wait_for


class Tap:
    """Passes on every stream of any method, and keeps all that the cloud is sent."""

    def __init__(self, target):
        self.address = free_address()
        self.received = []  # (method, metadata, bytes)
        self.delay = 0.0  # seconds added to each round trip
        self.answers = threading.Event()  # while it is clear, only heartbeats come back
        self.answers.set()
        self._target = target
        self._serving, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()))

    def __enter__(self):
        self._thread.start()
        wait_for(self._serving.is_set)
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._thread.join()

    @property
    def passes(self):
        messages = (EdgeMessage.FromString(data) for *_, data in list(self.received))
        return [message.forward for message in messages if message.HasField("forward")]

    def service(self, details):
        async def relay(requests, context):
            await self._relay(details, requests, context)

        return grpc.stream_stream_rpc_method_handler(relay)

    async def _serve(self):
        options = [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)]
        server = grpc.aio.server(handlers=[self], options=options)
        server.add_insecure_port(self.address)
        async with grpc.aio.insecure_channel(self._target, CLIENT_OPTIONS) as self._channel:
            await server.start()
            self._serving.set()
            await asyncio.to_thread(self._closed.wait)
            await server.stop(None)

    async def _relay(self, details, requests, context):
        loop, late, writing = asyncio.get_running_loop(), asyncio.Queue(), asyncio.Lock()

        async def recorded():
            async for data in requests:
                self.received.append((details.method, details.invocation_metadata, data))
                yield data

        async def write_late():
            while True:
                due, data = await late.get()
                await asyncio.sleep(due - loop.time())
                while not self.answers.is_set():  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                async with writing:
                    await context.write(data)

        call = self._channel.stream_stream(details.method)(recorded())
        writer = asyncio.create_task(write_late())
        try:
            async for data in call:
                if CloudMessage.FromString(data).HasField("hidden"):
                    late.put_nowait((loop.time() + self.delay, data))
                else:
                    async with writing:
                        await context.write(data)
        except grpc.RpcError as error:
            await context.abort(error.code(), error.details())
        finally:
            writer.cancel()
            call.cancel()


class Pair:
    def __init__(self, edge, clouds, tap):
        self.edge, self.clouds, self.cloud, self.tap = edge, clouds, clouds[0], tap


@contextmanager
def run_pair(model, *, edge=None, cloud=None, tapped=False, **both):
    """`edge` and `cloud` have each side's own settings."""
    cloud = {"role": "cloud", "nodes": 1, "wait": False} | both | (cloud or {})
    with ExitStack() as stack:
        clouds = stack.enter_context(run_nodes(model, **cloud))
        tap = stack.enter_context(Tap(clouds[0].address)) if tapped else None
        edge = {"role": "edge", "cloud": (tap or clouds[0]).address} | both | (edge or {})
        daemon = stack.enter_context(run_daemon(model, wait=False, **edge))
        for each in (*clouds, daemon):
            each.wait_ready()
        yield Pair(daemon, clouds, tap)
