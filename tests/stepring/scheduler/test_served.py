"""Grammars and prompt logprobs through the scheduler, on a prefill and a decode daemon."""

import asyncio
import json
import pickle
import re

import grpc
import pytest

from stepring import Grammar, Sampling, StepringError, TextCodec
from tests.checkpoints import tiny_checkpoint
from tests.executor.transfer.support import computed_tokens, run_all, schedulers
from tests.reference import TOLERANCE, Reference

PREFIX = [(7 * index) % 500 for index in range(70)]
REGEX = "[a-f]{3}-[0-9]{4}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), "llama", eos_token_id=511)


@pytest.fixture(scope="module")
def pair(model):
    with run_all(model, {"role": "prefill"}, {"role": "decode"}) as daemons:
        yield daemons


async def outputs_of(scheduler, prompt, sampling, **options):
    return [each async for each in scheduler.generate(prompt, sampling, **options)]


def test_prompt_logprobs_are_whole_whatever_was_chunked_cached_or_pulled(pair, model):
    reference, sampling = Reference(model), Sampling(max_tokens=3, prompt_logprobs=2)

    async def check(scheduler, ending, **options):
        """Returns how many tokens the decode side computed for the prompt."""
        prompt, before = PREFIX + ending, computed_tokens(pair[1])
        first, *rest = await outputs_of(scheduler, prompt, sampling, ignore_eos=True, **options)
        logprobs = reference.logits(prompt[:-1]).log_softmax(1)
        expected = logprobs[range(len(logprobs)), prompt[1:]].tolist()
        entries = first.prompt_logprobs
        assert [each.logprob for each in entries] == pytest.approx(expected, abs=TOLERANCE)
        assert [each.top_token_ids for each in entries] == logprobs.topk(2).indices.tolist()
        assert not any(each.prompt_logprobs for each in rest)
        return computed_tokens(pair[1]) - before - 2

    async def run():
        async with schedulers(*pair, max_step_tokens=25) as (prefill, decode):
            await outputs_of(decode, PREFIX, Sampling(max_tokens=1))
            assert await check(decode, [1]) == 71, "cached blocks alone give no logprobs"
            # The last of the four shared blocks gives the logprob of the token after it.
            assert await check(decode, [2, 3]) == 72 - 48
            assert await check(decode, [2, 3], cache_salt="another") == 72
            handover = await prefill.prefill([*PREFIX, 4], sampling, ignore_eos=True)
            assert await check(decode, [4], handover=pickle.loads(pickle.dumps(handover))) == 0

    asyncio.run(run())


def test_a_grammar_holds_over_a_handover_and_a_wrong_one_costs_no_prefill(pair):
    codec = TextCodec(pair[1].client.tokenizer())
    sampling = Sampling(
        grammar=Grammar(regex=REGEX), temperature=1, seed=3, logit_bias={70: 1, 9: 2}
    )

    async def run():
        async with schedulers(*pair) as (prefill, decode):
            texts = []
            for options in {}, {"prefill": prefill, "ignore_eos": True}:
                outputs = await outputs_of(decode, [5, 6], sampling, **options)
                assert outputs[-1].finish_reason == "stop"
                texts.append(codec.decode([t for each in outputs for t in each.token_ids][:-1]))
            assert re.fullmatch(REGEX, texts[0])
            assert (texts[1], decode.counters.pulls) == (texts[0], 1)

            steps = prefill.counters.steps
            with pytest.raises(StepringError) as raised:
                await outputs_of(decode, [5], Sampling(grammar={"regex": "("}), prefill=prefill)
            assert raised.value.code == grpc.StatusCode.INVALID_ARGUMENT
            assert raised.value.field.startswith("sampling.grammar")
            assert (prefill.counters.steps, decode.load) == (steps, 0)

    asyncio.run(run())


def test_min_tokens_outlast_a_prefill_and_give_way_to_the_models_limit(pair):
    stops = {"logit_bias": {511: 100}, "min_tokens": 5}

    async def length(scheduler, prompt, max_tokens, **options):
        outputs = await outputs_of(
            scheduler, prompt, Sampling(max_tokens=max_tokens, **stops), **options
        )
        return sum(len(each.token_ids) for each in outputs)

    async def run():
        async with schedulers(*pair) as (prefill, decode):
            assert await length(decode, [1], 9, prefill=prefill) == 6
            assert decode.counters.pulls == 1
            assert await length(decode, [1] * 253, 9) == 3
            with pytest.raises(StepringError, match="5 is more than max_tokens, 4"):
                await length(decode, [1], 4, prefill=prefill)

    asyncio.run(run())


def test_generate_constrains_and_scores(pair, model, tmp_path):
    def answer(*flags):
        done = pair[1].cli("generate", "hello", "--json", *flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    codec, schema = TextCodec(pair[1].client.tokenizer()), tmp_path / "schema"
    schema.write_text('{"enum": ["stepring"]}')
    scored, prompt = answer("--json-schema", schema, "--prompt-logprobs"), codec.encode("hello")
    assert json.loads(codec.decode(scored["token_ids"][:-1])) == "stepring"
    logprobs = Reference(model).logits(prompt[:-1]).log_softmax(1)[range(4), prompt[1:]]
    assert scored["prompt_logprobs"] == pytest.approx(logprobs.tolist(), abs=TOLERANCE)
    x, y = codec.encode("xy")
    rules = f"--allowed-token={x}", f"--allowed-token={y}", f"--logit-bias={x}=100", "--bad-word=xx"
    assert answer(*rules, "--max-tokens=6")["text"] == "xyxyxy"


def test_a_grammar_waits_for_a_daemon_that_is_away_as_long_as_any_request(pair):
    daemon, sampling = pair[1], Sampling(grammar=Grammar(choice={"texts": ["ab"]}))

    async def run():
        async with schedulers(daemon, reconnect_timeout=0.1) as [hasty]:
            daemon.kill()
            with pytest.raises(StepringError, match=r"gave up after 0\.1 s"):
                await outputs_of(hasty, [5], sampling)
        daemon.start()
        await asyncio.to_thread(daemon.wait_ready)
        async with schedulers(daemon) as [patient]:
            daemon.kill()
            outputs = asyncio.create_task(outputs_of(patient, [5], sampling))
            await asyncio.sleep(0)
            assert patient.load == 1
            daemon.start()
            assert (await outputs)[-1].finish_reason == "stop"

    asyncio.run(run())
