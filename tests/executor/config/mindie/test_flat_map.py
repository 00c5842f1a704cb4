import pytest

from executor.config.mindie.flat_map import REQUIRED
from executor.config.settings import Settings
from tests.executor.config.mindie.support import GONE, load, refusal

ONE_NODE = {
    "globalWorldSize": "0",
    "globalRankIds": "",
    "masterIP": "",
    "localIP": "",
    "slaveIPs": "",
    "dp": GONE,
    "tp": GONE,
}
ON_MASTER = {"globalRankIds": "0,1", "isMaster": "true", "localIP": "127.0.0.1"}


def test_a_slaves_map_takes_its_node_from_its_ranks(files):
    assert load(files.flat()) == Settings(
        model="/no/such/weights",
        listen="127.0.0.3:2120",
        master="127.0.0.1:2120",
        nodes=3,
        node_rank=2,
        device_ids=(2, 3),
        tp=2,
        dp=3,
        ep=1,
        block_size=64,
        kv_gib=8,
        swap_gib=1,
    )


def test_the_masters_map(files):
    settings = load(files.flat(**ON_MASTER, multiNodesInferPort=GONE))
    assert (settings.nodes, settings.node_rank, settings.listen) == (3, 0, "127.0.0.1:1120")


def test_one_node_is_no_slave_whatever_is_master_says(files):
    settings = load(files.flat(**ONE_NODE, interNodeTLSEnabled="1"))
    assert (settings.nodes, settings.tp, settings.master, settings.tls) == (1, 2, None, None)
    assert settings.listen == Settings(model="m").listen


def test_a_rank_table_beats_the_map_and_local_ip_finds_the_node(files):
    settings = load(files.flat(localIP="127.0.0.2", dp="2"), rank_table=files.table())
    assert (settings.nodes, settings.node_rank, settings.device_ids) == (2, 1, (0, 1, 6, 7))


def test_tls_keys_are_strings_too(files):
    paths = {"interNodeTlsCert": "/c", "interNodeTlsPk": "/k", "interNodeTlsCaPath": "/ca/"}
    tls = load(files.flat(interNodeTLSEnabled="1", interNodeTlsCaFiles="a.pem,", **paths)).tls
    assert (tls.cert, tls.key, tls.ca) == ("/c", "/k", "/ca/a.pem")


def test_an_open_address_needs_consent_when_the_map_is_silent_on_tls(files):
    file = files.flat(interNodeTLSEnabled=GONE, masterIP="203.0.113.1")
    assert f"master is node 0's address in {file}" in refusal(file)
    assert load(file, insecure=True).master == "203.0.113.1:2120"


@pytest.mark.parametrize("key", REQUIRED)
def test_required_keys(files, key):
    file = files.flat(**{key: GONE})
    assert refusal(file) == f"{file} needs a value for {key}"


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({"deploy_type": "INTRA_PROCESS"}, "deploy_type in {} is 'INTRA_PROCESS'"),
        ({"world_size": "0"}, "world_size in {}: "),
        ({"npu_device_ids": "2,3,4"}, "world_size in {} is 2, but npu_device_ids has 3"),
        ({"npu_device_ids": "2;3"}, "npu_device_ids in {}: "),
        ({"globalWorldSize": "5"}, "globalWorldSize in {} is 5, not a multiple of world_size 2"),
        ({"globalRankIds": "3,4"}, "globalRankIds in {} is [3, 4]"),
        ({"globalRankIds": "6,7"}, "globalRankIds in {} is [6, 7]"),
        ({"globalRankIds": ""}, "{} needs a value for globalRankIds"),
        ({"isMaster": "1"}, "isMaster in {} is '1', but the master is the node with rank 0"),
        ({"isMaster": "maybe"}, "isMaster in {}: "),
        ({"slaveIPs": "127.0.0.3"}, "slaveIPs in {} has 1, but"),
        ({"masterIP": ""}, "{} needs a value for masterIP"),
        (ON_MASTER | {"localIP": "127.0.0.9"}, "localIP in {} is 127.0.0.9, but this is the mas"),
        (ONE_NODE | {"multiNodesInferEnabled": "1"}, "multiNodesInferEnabled in {} is on, but"),
        ({"multiNodesInferPort": "70000"}, "multiNodesInferPort in {}: "),
        ({"dp": "1"}, "the 6 devices of npu_device_ids in {} on 3 nodes, as it would with dp 3"),
        ({"layerwiseDisaggregated": "true"}, "{} needs a value for layerwiseDisaggregatedRoleType"),
        ({"role": "both"}, "role in {} is 'both'"),
    ],
)
def test_a_problem_names_the_key_and_the_file(files, keys, text):
    file = files.flat(**keys)
    (problem,) = refusal(file).splitlines()
    assert text.replace("{}", file) in problem
