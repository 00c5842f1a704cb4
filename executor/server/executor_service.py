"""The Executor service: what a scheduler calls."""

from typing import Any

import grpc

from executor.dispatch.lane import CallError
from executor.grammars.compiler import GrammarCompiler
from executor.images import ImagePreparer
from executor.node.base import Node
from executor.server.service import Service
from executor.server.status_codes import Context, abort, abort_with, until_it_ends
from executor.server.step_stream import StepStream, read_open
from stepring.v1 import executor_pb2 as pb

EXECUTOR = "stepring.v1.Executor"


class ExecutorService(Service):
    def __init__(self, node: Node, grammars: GrammarCompiler) -> None:
        super().__init__(node)
        self._grammars = grammars
        self._images = ImagePreparer()

    def handler(self) -> grpc.GenericRpcHandler:
        """By hand, since the generated one would turn Run's bytes into messages and back."""
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "GetInfo": grpc.unary_unary_rpc_method_handler(
                self.get_info, response_serializer=pb.Info.SerializeToString
            ),
            "GetTokenizer": grpc.unary_unary_rpc_method_handler(
                self.get_tokenizer, response_serializer=pb.Tokenizer.SerializeToString
            ),
            "CompileGrammar": grpc.unary_unary_rpc_method_handler(
                self.compile_grammar,
                request_deserializer=pb.Grammar.FromString,
                response_serializer=pb.CompileGrammarResponse.SerializeToString,
            ),
            "PrepareImages": grpc.unary_unary_rpc_method_handler(
                self.prepare_images,
                request_deserializer=pb.ImagePrompt.FromString,
                response_serializer=pb.PrepareImagesResponse.SerializeToString,
            ),
            "Run": grpc.stream_stream_rpc_method_handler(self.run),
        }
        return grpc.method_handlers_generic_handler(EXECUTOR, methods)

    async def get_info(self, _: bytes, context: Context) -> pb.Info:
        return (await self._instance(context)).info

    async def get_tokenizer(self, _: bytes, context: Context) -> pb.Tokenizer:
        model = (await self._instance(context)).plan.model
        if model.no_tokenizer:
            await abort(context, grpc.StatusCode.NOT_FOUND, model.no_tokenizer)
        return model.tokenizer

    async def compile_grammar(
        self, grammar: pb.Grammar, context: Context
    ) -> pb.CompileGrammarResponse:
        spec, master = (await self._instance(context)).plan.spec, await self._master(context)
        return await self._grammars.compile(grammar, spec, master.meshes)

    async def prepare_images(
        self, prompt: pb.ImagePrompt, context: Context
    ) -> pb.PrepareImagesResponse:
        info, master = (await self._instance(context)).info, await self._master(context)
        try:
            return await self._images.prepare(prompt, info, master.meshes)
        except CallError as error:
            await abort_with(context, error)

    async def run(self, _: object, context: Context) -> None:
        # First, since gRPC's client hides a refusal that overtakes its own write.
        opening = await until_it_ends(read_open(context), context)
        if opening is None:
            return
        instance = await self._instance(context)
        if instance.info.role == pb.ROLE_CLOUD:
            message = "this is a layerwise cloud, which takes steps only from its edge; call that"
            await abort(context, grpc.StatusCode.FAILED_PRECONDITION, message)
        window = instance.info.limits.max_steps_in_flight
        stream = StepStream(context, self._node.lifecycle, window)
        await until_it_ends(stream.serve(opening, instance.groups, instance.info), context)
