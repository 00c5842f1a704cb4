"""The daemon's compiler and its real child, under limits that are quick to reach."""

import asyncio

from executor.dispatch.meshes import Meshes
from executor.grammars import compiler
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Spec, Vocabulary

BYTES = Vocabulary(tokens=[bytes([byte]) for byte in range(128)], digest=b"ascii")
LIMITS = pb.Limits(
    max_grammar_bytes=1 << 19, max_grammar_seconds=9, max_grammar_memory_bytes=8 << 20
)


def compile_all(grammars, vocabulary=BYTES):
    async def run():
        spec, made = Spec(vocabulary=vocabulary, limits=LIMITS), compiler.GrammarCompiler()
        async with made.running():
            return await asyncio.gather(*(made.compile(each, spec, Meshes()) for each in grammars))

    return asyncio.run(run())


def test_a_grammar_that_takes_too_much_memory_fails_alone_and_so_does_one_too_many(monkeypatch):
    monkeypatch.setattr(compiler, "MAX_WAITING", 2)
    large = pb.Grammar(choice={"texts": [f"{n:x}" for n in range(60_000)]})
    small, other = pb.Grammar(regex="a"), pb.Grammar(regex="b")
    refused, first, again, crowded_out = compile_all([large, small, small, other])
    assert refused.error.code == pb.CODE_RESOURCE_EXHAUSTED
    assert f"over max_grammar_memory_bytes, {8 << 20}" in refused.error.message
    assert first.grammar.compiled
    assert again is first
    assert crowded_out.error.code == pb.CODE_UNAVAILABLE


def test_a_model_without_a_tokenizer_says_so():
    [refused] = compile_all([pb.Grammar(regex="a")], Vocabulary(problem="it has no tokenizer"))
    assert refused.error.message == "sampling.grammar: cannot be used: it has no tokenizer"
