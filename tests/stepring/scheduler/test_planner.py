"""The planner against the real runner, on a backend whose tokens depend on all of its KV."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepring import StepringError
from stepring.scheduler.planner import Planner
from stepring.v1 import executor_pb2 as pb
from tests.stepring.scheduler.pipeline import Pipeline
from tests.stepring.scheduler.support import expected_output, make_info, make_runner, requests


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(requests, min_size=1, max_size=10),
    st.builds(make_info, st.integers(6, 12), st.integers(0, 8), st.sampled_from([0, 2, 5])),
    st.booleans(),
    st.integers(1, 4),
    st.integers(1, 20),
    st.integers(1, 5),
    # When each fault comes, how many unanswered requests have run by then, and whether KV is kept.
    st.dictionaries(st.integers(0, 20), st.tuples(st.integers(0, 4), st.booleans()), max_size=3),
)
def test_every_request_gets_its_own_tokens_and_every_block_comes_back(
    requests, info, overlap, depth, max_step_tokens, iterations, faults
):
    info.overlap = overlap
    pipeline = Pipeline(info, depth, max_step_tokens=max_step_tokens, iterations=iterations)
    planner, outputs = pipeline.planner, {}
    for tick in range(1000):
        for index, each in enumerate(requests):
            if each["arrives"] == tick:
                stops = {"max_tokens": each["max_tokens"], "stop_token_ids": [each["stop"]]}
                outputs[index] = pipeline.add(each["prompt"], **stops)
            if each["aborts"] == tick:
                planner.abort(outputs[index].id)
        pipeline.send()
        if tick in faults:
            pipeline.kill(*faults[tick], fault="a worker died" * (tick % 2))
        elif not pipeline.answer():
            assert not len(planner), "it has work, and is waiting for nothing"
            if tick > 8:
                break

    for index, each in enumerate(requests):
        tokens = outputs[index].tokens
        expected = expected_output(each["prompt"], each["max_tokens"], each["stop"])
        assert tokens == expected[: len(tokens)]
        if each["aborts"] is None:
            assert tokens == expected
            reason = "stop" if each["stop"] in tokens else "length"
            assert outputs[index][-1].finish_reason == reason
    assert planner.kv_cache.device.num_free == info.kv.device_blocks
    assert planner.kv_cache.host.num_free == info.kv.host_blocks


def test_a_block_is_shared_only_after_its_step_has_succeeded():
    planner = Planner(make_info(16))
    runner, prompt = make_runner(make_info(16)), [1] * 9

    def computed_tokens_of_a_new_request():
        planner.add(prompt, pb.Sampling(max_tokens=1), lambda _: None)
        step = planner.plan()[-1]
        return step, step.new_sequences[0].computed_tokens

    first, _ = computed_tokens_of_a_new_request()
    assert computed_tokens_of_a_new_request()[1] == 0
    planner.apply(runner.run(pb.RunRequest(step=first)).result)
    assert computed_tokens_of_a_new_request()[1] == 8
    planner.lose_kv()
    assert computed_tokens_of_a_new_request()[1] == 0


@pytest.mark.parametrize("iterations", [1, 3])
def test_drafts_leave_the_pipeline_full_and_only_accepted_tokens_in_the_cache(iterations):
    pipeline = Pipeline(make_info(16, drafts=5), depth=3, iterations=iterations)
    first = pipeline.add([1, 2], max_tokens=50)
    while len(first.tokens) < 50 - 3 * iterations:
        pipeline.send()
        assert pipeline.planner.steps_in_flight == 3
        pipeline.answer()
    pipeline.run()
    accepted = sum(each.accepted_tokens for each in pipeline.results)
    assert 20 < accepted < sum(sum(each.draft_counts) for each in pipeline.results)

    prompt = [1, 2, *first.tokens]
    second = pipeline.add(prompt, max_tokens=4)
    pipeline.run()
    assert first.tokens + second.tokens == expected_output([1, 2], 54, None)
    assert pipeline.planner.counters.prefix_hit_tokens == 48


def test_a_scheduler_can_decline_drafts():
    planner = Planner(make_info(16, drafts=5), speculate=False)
    planner.add([1], pb.Sampling(), print)
    assert not planner.plan()[-1].draft_counts


def test_only_requests_with_the_same_salt_share_a_prefix():
    pipeline, hits = Pipeline(make_info(16)), []
    for salt in "", "a", "\ud800", "a", "":
        pipeline.add([1] * 9, extras={"cache_salt": salt}, max_tokens=1)
        pipeline.run()
        hits.append(pipeline.planner.counters.prefix_hit_tokens)
    assert hits == [0, 0, 0, 8, 16]


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "text"),
    [
        ([], 1, "empty"),
        ([-1], 1, "outside the vocabulary"),
        ([1] * 64, 1, "model's limit of 64"),
        ([1] * 8, 10, "do not fit in the KV cache of 16"),
        ([1] * 17, 0, "do not fit"),
    ],
)
def test_a_request_that_can_never_run_is_refused_at_once(prompt, max_tokens, text):
    with pytest.raises(StepringError, match=text):
        Planner(make_info(4)).add(prompt, pb.Sampling(max_tokens=max_tokens), print)


@pytest.mark.parametrize("only_when_decoding", [False, True])
def test_a_request_that_breaks_every_step_is_failed_alone(only_when_decoding):
    info, prompts = make_info(16), [[1, 2], [7, 7, 7], [3], [4, 5]]
    planner, runner, outputs = Planner(info), make_runner(info), [[] for _ in prompts]
    ids = [
        planner.add(prompt, pb.Sampling(max_tokens=12), output.append)
        for prompt, output in zip(prompts, outputs, strict=True)
    ]
    faults = 0
    while messages := planner.plan():
        *cleanups, step = messages
        if isinstance(step, pb.Cleanup):
            break
        decodes = ids[1] not in [each.id for each in step.new_sequences]
        if ids[1] in step.sequence_ids and (decodes or not only_when_decoding):
            faults += 1
            planner.lose_kv(StepringError(None, "a worker died"))
            runner = make_runner(info)
        else:
            for cleanup in cleanups:
                runner.run(pb.RunRequest(cleanup=cleanup))
            planner.apply(runner.run(pb.RunRequest(step=step)).result)

    assert faults == 4
    assert "4 faults in a row; the last: a worker died" in str(outputs.pop(1)[-1])
    for prompt, parts in zip(prompts[:1] + prompts[2:], outputs, strict=True):
        assert [t for part in parts for t in part.token_ids] == expected_output(prompt, 12, None)


def test_a_restarted_daemon_with_less_room_or_another_model_is_noticed():
    planner, outputs = Planner(make_info(16)), []
    planner.add([1] * 30, pb.Sampling(max_tokens=1), outputs.append)
    planner.add([1], pb.Sampling(max_tokens=1), outputs.append)
    planner.adopt(make_info(4))
    assert (len(planner), str(*outputs)) == (1, "the daemon now has room for 17 tokens, not 31")
    other = make_info(4)
    other.model.name = "another"
    with pytest.raises(StepringError, match="now serves another"):
        planner.adopt(other)
    other = make_info(4)
    other.model.dtype = "bfloat16"
    with pytest.raises(StepringError, match=r"now serves .* in bfloat16"):
        planner.adopt(other)


def test_decode_steps_fill_the_stream_interval_unless_a_prompt_waits():
    planner = Planner(make_info(32), stream_interval=0.035)
    runner = make_runner(make_info(32))

    def iterations_at(seconds_a_pass):
        step = planner.plan()[-1]
        result = runner.run(pb.RunRequest(step=step)).result
        result.run_ns = int(seconds_a_pass * step.iterations * 1e9)
        planner.apply(result)
        return step.iterations

    planner.add([1, 2], pb.Sampling(max_tokens=40), lambda _: None)
    assert [iterations_at(each) for each in (0.01, 0.01, 0.1, 0.01)] == [1, 3, 3, 1]
    planner.add([3, 4], pb.Sampling(max_tokens=40), lambda _: None)
    assert [iterations_at(0.01) for _ in range(2)] == [1, 3]


@pytest.mark.parametrize(("overlap", "ms", "depth"), [(True, 10, 3), (True, 30, 2), (False, 10, 2)])
def test_a_third_step_is_in_flight_only_for_short_steps_that_overlap(overlap, ms, depth):
    info = make_info(8)
    info.overlap = overlap
    planner = Planner(info)
    planner.add([1], pb.Sampling(), lambda output: None)
    planner.plan()
    planner.apply(pb.StepResult(token_counts=[1], token_ids=[2], run_ns=ms * 10**6))
    assert planner.depth == depth


def test_a_step_admits_only_so_many_tokens_even_if_they_are_cached(monkeypatch):
    monkeypatch.setattr("stepring.scheduler.planner.ADMITTED_TOKENS", 18)
    planner, runner = Planner(make_info(16)), make_runner(make_info(16))
    planner.add([1] * 9, pb.Sampling(max_tokens=1), lambda _: None)
    planner.apply(runner.run(pb.RunRequest(step=planner.plan()[-1])).result)
    for _ in range(3):
        planner.add([1] * 9, pb.Sampling(max_tokens=1), lambda _: None)
    assert [len(planner.plan()[-1].new_sequences) for _ in range(2)] == [2, 1]
