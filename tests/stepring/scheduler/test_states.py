"""The planner keeps to what KvInfo.states allows, since the real runner would refuse the rest."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stepring.scheduler.pipeline import Pipeline
from tests.stepring.scheduler.support import expected_output, make_info, requests


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(requests, min_size=4, max_size=8),
    st.integers(1, 3),
    st.booleans(),
    st.integers(1, 3),
    st.tuples(st.integers(2, 12), st.integers(0, 3)),
)
def test_no_step_is_refused_through_preemptions_and_a_fault(
    requests, states, overlap, depth, fault
):
    info = make_info(device_blocks=6)
    info.kv.states, info.overlap = states, overlap
    pipeline = Pipeline(info, depth, max_step_tokens=6)
    outputs = [
        pipeline.add(each["prompt"], max_tokens=each["max_tokens"], stop_token_ids=[each["stop"]])
        for each in requests
    ]
    steps, ran = fault
    pipeline.run(steps)
    pipeline.send()
    pipeline.kill(ran)
    pipeline.run()
    for each, output in zip(requests, outputs, strict=True):
        assert output.tokens == expected_output(each["prompt"], each["max_tokens"], each["stop"])
