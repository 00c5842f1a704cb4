"""CompileGrammar and its limits, and grammars over two ranks with overlap and a recovery."""

import asyncio
import json
import os
import signal
from contextlib import suppress

import grpc
import psutil
import pytest

from stepring import AsyncClient, Scheduler, StepringError
from stepring.v1 import executor_pb2 as pb
from tests.daemon import run_daemon, wait_for
from tests.schemas import answer, assert_valid_through_a_kill
from tests.thinking import START, STOP, TEXT, encode, reasoning_checkpoint

WRONG, TOO_MUCH = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return reasoning_checkpoint(tmp_path_factory.mktemp("grammars"))


@pytest.fixture(scope="module")
def daemon(folder):
    settings = {"tp": 2, "overlap": True, "kv_blocks": 96, "max_step_sequences": 16}
    with run_daemon(folder, early_stopping_text=TEXT, **settings) as daemon:
        yield daemon


def doubling(depth):
    """Each level intersects the one below with itself, in every way."""
    levels = {"0": {"anyOf": [{"minimum": n} for n in range(9)]}}
    for level in range(depth):
        below = {"$ref": f"#/$defs/{level}"}
        levels[str(level + 1)] = {"allOf": [below, below]}
    return json.dumps({"type": "integer", "$ref": f"#/$defs/{depth}", "$defs": levels})


def chain(length):
    rules = (f"T{n}: T{n + 1}" for n in range(length))
    return "\n".join(["start: T0", *rules, f'T{length}: "a"'])


@pytest.mark.parametrize(
    ("grammar", "code", "why"),
    [
        ({"json_schema": "{"}, WRONG, "line 1 column 2"),
        ({"json_schema": '{"type": "text"}'}, WRONG, "text"),
        (
            {"json_schema": '{"uniqueItems": true, "x-guidance": {"lenient": true}}'},
            WRONG,
            "unique",
        ),
        ({"json_schema": '{"$ref": "other.json"}'}, WRONG, "other.json"),
        ({"json_schema": '{"const": "\\ud800"}'}, WRONG, "escape"),
        ({"json_schema": "[" * 100_000}, TOO_MUCH, "nested too deeply"),
        ({"json_schema": doubling(8)}, TOO_MUCH, "json_schema: schema too large"),
        ({"regex": "(a"}, WRONG, "unclosed group"),
        ({"choice": {}}, WRONG, "is empty"),
        ({"context_free": "root ::= other"}, WRONG, "other"),
        ({"context_free": 'start: start "a"'}, WRONG, "no token"),
        ({"context_free": chain(20_000)}, TOO_MUCH, "deep"),
        ({"structural_tag": '{"format": {"type": "dispatch"}}'}, WRONG, "dispatch"),
        ({"compiled": b'start: "a"'}, WRONG, "not from CompileGrammar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_grammar_is_refused_by_name(daemon, grammar, code, why):
    with pytest.raises(StepringError, match=why) as refused:
        daemon.client.compile_grammar(pb.Grammar(**grammar))
    assert refused.value.code == code
    assert refused.value.field == f"sampling.grammar.{next(iter(grammar))}"


def test_a_grammar_that_is_too_large_is_refused_at_once(daemon):
    most = daemon.client.info().limits.max_grammar_bytes
    with pytest.raises(StepringError, match=f"over max_grammar_bytes, {most}"):
        daemon.client.compile_grammar(pb.Grammar(regex="a" * most))


def compiler_of(daemon):
    children = psutil.Process(daemon.process.pid).children()
    [found] = [child for child in children if "workers.grammars" in child.cmdline()]
    return found


def test_a_slow_grammar_holds_up_neither_steps_nor_other_grammars(daemon, folder):
    """The slow one's trial is stopped with a signal, so that no clock decides the order."""
    # The GBNF reader inlines each rule into the next, and so takes ever longer for each.
    rules = (f"r{n} ::= r{n + 1} r{n + 1}" for n in range(9000))
    slow = pb.Grammar(context_free="\n".join(["root ::= r0", *rules, 'r9000 ::= "a"']))

    def long_trial():
        for process in compiler_of(daemon).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if sum(process.cpu_times()[:2]) > 0.2:
                    return process
        return None

    async def run():
        async with AsyncClient(daemon.address) as client, Scheduler(client) as scheduler:
            await client.compile_grammar(pb.Grammar(json_object=True))
            refused = asyncio.create_task(client.compile_grammar(slow))
            (trial := await asyncio.to_thread(wait_for, long_trial)).suspend()
            asked = pb.Sampling(grammar={"regex": "ok"}, thinking_budget=2)
            found = await answer(scheduler, [7, START], asked)
            assert found.token_ids[2:] == encode(folder, TEXT + "ok")
            assert not refused.done()
            trial.resume()
            with pytest.raises(StepringError, match="over max_grammar_seconds, 2,") as error:
                await refused
            assert error.value.code == TOO_MUCH

    asyncio.run(run())


def test_a_compiler_that_has_died_is_replaced(daemon):
    daemon.client.compile_grammar(pb.Grammar(regex="before"))
    os.kill(pid := compiler_of(daemon).pid, signal.SIGKILL)
    wait_for(lambda: not psutil.pid_exists(pid))
    assert daemon.client.compile_grammar(pb.Grammar(regex="after")).compiled


def test_answers_validate_and_stay_the_same_while_a_worker_is_killed(daemon):
    assert_valid_through_a_kill(daemon, [7, START, STOP], range(6))
