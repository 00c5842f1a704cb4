import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executor.config import topology as module
from executor.config.settings import Settings
from executor.config.topology import Layout, Shape, make_topology
from executor.errors import ConfigError

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=80)
DENSE, MOE = Shape(heads=64), Shape(heads=64, experts=256, expert_width=512)


def divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


@st.composite
def working(draw):
    """Built from the rules, not filtered by the code under test."""
    nodes, per_node = draw(st.integers(1, 4)), draw(st.integers(1, 8))
    world = nodes * per_node
    within, across = divisors(per_node), [per_node * each for each in divisors(nodes)]
    group = draw(st.sampled_from(within + across))
    pp = draw(st.sampled_from(divisors(group)))
    tp = draw(st.sampled_from(divisors(group // pp)))
    sp = draw(st.sampled_from([1, tp]))
    layout = Layout(tp, world // group, group // pp // tp, sp, nodes=nodes, pp=pp)
    if draw(st.booleans()):
        layout = replace(layout, device_ids=tuple(draw(st.permutations(range(8)))[:per_node]))
    if draw(st.booleans()):
        return layout, DENSE
    ep = draw(st.sampled_from(divisors(ranks := world // pp)))
    ep, etp = draw(st.sampled_from([(ep, ranks // ep), (ep, None), (None, ranks // ep)]))
    return replace(layout, ep=ep, etp=etp), MOE


SIZE = st.integers(1, 9)
ANY_LAYOUT = st.builds(
    Layout,
    *[SIZE] * 2,
    *[st.sampled_from([1, 1, 2, 3])] * 2,
    *[st.none() | SIZE] * 2,
    nodes=st.integers(1, 3),
    pp=st.sampled_from([1, 1, 2, 3]),
    device_ids=st.none() | st.lists(st.integers(0, 15), min_size=1, max_size=6).map(tuple),
)
ANY_SHAPE = st.none() | st.builds(
    Shape, st.integers(0, 9), st.integers(0, 5), st.sampled_from([0, 3, 64]), st.integers(0, 4)
)


def refusal(layout, shape):
    with pytest.raises(ConfigError) as error:
        make_topology(layout, shape)
    return str(error.value)


def advised(layout, message):
    """The layout of a user who adds the flags at the end of the message."""
    flags = re.findall(r"--(\w+) (\d+)", message.partition("nearest layout")[2])
    return replace(layout, **{name: int(size) for name, size in flags}) if flags else None


def test_mindies_example_of_expert_groups():
    groups = make_topology(Layout(tp=8, ep=4, etp=2), MOE).groups
    assert groups["etp"] == ((0, 1), (2, 3), (4, 5), (6, 7))
    assert groups["ep"] == ((0, 2, 4, 6), (1, 3, 5, 7))


def test_tp_is_innermost_then_cp_then_dp():
    groups = make_topology(Layout(tp=2, cp=2, dp=2), DENSE).groups
    assert groups["tp"] == ((0, 1), (2, 3), (4, 5), (6, 7))
    assert groups["cp"] == ((0, 2), (1, 3), (4, 6), (5, 7))
    assert groups["dp"] == ((0, 1, 2, 3), (4, 5, 6, 7))


def test_unset_expert_sizes_fill_the_world_of_an_moe_model():
    def sizes(shape, **given):
        found = make_topology(Layout(tp=4, dp=2, **given), shape).sizes
        return found["ep"], found["etp"]

    assert [sizes(MOE), sizes(MOE, ep=2), sizes(MOE, etp=2)] == [(8, 1), (2, 4), (4, 2)]
    assert [sizes(DENSE), sizes(DENSE, ep=1), sizes(None, ep=2)] == [(1, 1), (1, 1), (2, 4)]


@SEEDED
@given(working())
def test_each_kind_of_group_has_every_rank_once(case):
    layout, shape = case
    topology = make_topology(layout, shape)
    widths = topology.sizes | {"dp": layout.pp * layout.tp * layout.cp}
    for kind, groups in topology.groups.items():
        assert sorted(rank for group in groups for rank in group) == list(range(layout.world))
        assert {len(group) for group in groups} == {widths[kind]}


@SEEDED
@given(working())
def test_groups_that_cross_meet_in_one_rank(case):
    topology = make_topology(*case)
    groups = {kind: [set(each) for each in topology.groups[kind]] for kind in topology.groups}
    for stage in map(set, zip(*topology.groups["pp"], strict=True)):
        for group in (each & stage for each in groups["dp"]):
            tps, cps = ([each for each in groups[kind] if each & group] for kind in ("tp", "cp"))
            assert all(tp | cp <= group and len(tp & cp) == 1 for tp in tps for cp in cps)
        if case[1] is MOE:
            eps, etps = ([each for each in groups[kind] if each & stage] for kind in ("ep", "etp"))
            assert all(ep | etp <= stage and len(ep & etp) == 1 for ep in eps for etp in etps)


def test_stages_lie_within_a_dp_group_and_experts_within_a_stage():
    groups = make_topology(Layout(tp=2, pp=2, dp=2), MOE).groups
    assert groups["pp"] == ((0, 2), (1, 3), (4, 6), (5, 7))
    assert groups["ep"] == ((0, 1, 4, 5), (2, 3, 6, 7))
    message = refusal(Layout(pp=4), Shape(heads=4, layers=3))
    assert message == (
        "pp 4 must not pass the model's 3 layers. The nearest layout that works has --pp 3"
    )


@SEEDED
@given(working())
def test_dp_groups_are_dealt_to_nodes_in_order(case):
    layout, _ = case
    topology = make_topology(*case)
    rank_infos, per_node = topology.rank_infos, layout.world // layout.nodes
    assert [rank_info.rank for rank_info in rank_infos] == list(range(layout.world))
    assert [rank_info.node for rank_info in rank_infos] == sorted(
        list(range(layout.nodes)) * per_node
    )
    for index, group in enumerate(topology.groups["dp"]):
        assert {rank_infos[rank].dp_group for rank in group} == {index}
        nodes = {rank_infos[rank].node for rank in group}
        assert len(nodes) == 1 or len(group) == len(nodes) * per_node
    assert [rank_info.dp_group for rank_info in rank_infos] == sorted(
        rank_info.dp_group for rank_info in rank_infos
    )
    for node in range(layout.nodes):
        here = [(rank_info.local_rank, rank_info.device_id) for rank_info in topology.on_node(node)]
        assert here == list(enumerate(layout.device_ids or range(per_node)))


@SEEDED
@given(working())
def test_dp_groups_run_in_lockstep_only_if_experts_span_them(case):
    topology = make_topology(*case)
    spanning = any(
        len({topology.rank_infos[rank].dp_group for rank in group}) > 1
        for group in topology.groups["ep"] + topology.groups["etp"]
    )
    assert topology.lockstep == spanning
    for groups in topology.groups.values():
        assert all(any({*group} <= {*mesh} for mesh in topology.meshes) for group in groups)


def test_nodes_may_have_different_devices():
    rank_infos = make_topology(Layout(tp=4, nodes=2, device_ids=(0, 1, 7, 0)), DENSE).rank_infos
    assert [(rank_info.node, rank_info.device_id) for rank_info in rank_infos] == [
        (0, 0),
        (0, 1),
        (1, 7),
        (1, 0),
    ]


@pytest.mark.parametrize(
    ("layout", "shape", "rule", "advice"),
    [
        (Layout(tp=4, sp=2), DENSE, "sp 2 must be 1 or equal tp", "--sp 1"),
        (Layout(tp=3, nodes=2), DENSE, "must divide evenly among the 2 nodes", "--tp 4"),
        (Layout(tp=2, dp=3, nodes=2), DENSE, "must fit in one node or span whole", "--dp 4"),
        (Layout(tp=12), Shape(heads=9), "must not pass the model's 9 attention heads", "--tp 9"),
        (Layout(tp=2, ep=2), DENSE, "the model has no experts", "--ep 1"),
        (Layout(tp=8, ep=4, etp=4), MOE, "ep 4 x etp 4 must equal", "--"),
        (Layout(tp=8), Shape(8, 4), "must not pass the model's 4 experts", "--"),
        (Layout(tp=2, device_ids=(0, 1, 2, 3)), DENSE, "must name one device for each", "--"),
        (Layout(tp=2, device_ids=(1, 1)), DENSE, "must not name a node's device twice", "--device"),
    ],
)
def test_a_refusal_has_the_rule_and_advice(layout, shape, rule, advice):
    message = refusal(layout, shape)
    assert rule in message
    assert advice in message


@SEEDED
@given(ANY_LAYOUT, ANY_SHAPE)
def test_the_advice_is_a_layout_that_works(layout, shape):
    try:
        make_topology(layout, shape)
    except ConfigError as error:
        message = str(error)
    else:
        return
    if other := advised(layout, message):
        assert len(make_topology(other, shape).rank_infos) == other.world
    else:
        assert layout.device_ids, "with no devices fixed, some layout always works"


@pytest.mark.parametrize("nodes", [1, 7, 60, 256])
@pytest.mark.parametrize("shape", [DENSE, MOE])
def test_huge_sizes_are_refused_after_a_bounded_search(monkeypatch, nodes, shape):
    tried, candidates = [], module._candidates
    monkeypatch.setattr(
        module, "_candidates", lambda *given: (tried.append(1) or x for x in candidates(*given))
    )
    layout = Layout(tp=1024, dp=1024, cp=1024, sp=7, ep=1024, etp=1024, nodes=nodes)
    message = refusal(layout, shape)
    assert len(tried) <= 30_000
    other = advised(layout, message)
    accepted = Settings(model="m", **vars(other))
    assert len(make_topology(accepted.layout, shape).rank_infos) == other.world
