import json

import pytest

from tests.executor.config.mindie.support import MASTER, load, refusal, sources_of

ONE_NODE = {"globalWorldSize": "0", "globalRankIds": "", "dp": "1"}
SEVERAL = "layerwiseDisaggregatedMultiNodesInferEnabled"


def layerwise(role_type, hosts=("127.0.0.4",)):
    return {
        "layerwiseDisaggregated": True,
        "layerwiseDisaggregatedRoleType": role_type,
        "layerwiseDisaggregatedSlaveIpAddress": list(hosts),
    }


def config(files, server, backend=(), **model):
    content = files.sample("config.json")
    content["ServerConfig"] |= server
    content["BackendConfig"] |= {"interNodeTLSEnabled": False, **dict(backend)}
    content["BackendConfig"]["ModelDeployConfig"]["ModelConfig"][0] |= model
    return files.write("config.json", content)


def test_config_json_makes_a_pair(files):
    models = {"startLayerNum": 2, "endLayerNum": 3}
    edge = load(config(files, layerwise("master"), models=models))
    cloud = load(config(files, layerwise("slave"), models=models))
    assert (edge.role, edge.listen, edge.cloud) == ("edge", "127.0.0.1:7650", "127.0.0.4:2120")
    assert (cloud.role, cloud.listen, cloud.cloud) == ("cloud", edge.cloud, None)
    assert {(each.first_layers, each.last_layers) for each in (edge, cloud)} == {(2, 3)}


def test_a_pair_takes_the_files_tls_and_is_closed_without(files):
    remote = layerwise("master", ["192.0.2.4"])
    assert load(config(files, remote, {"interNodeTLSEnabled": True})).tls_key.endswith("node.key")
    assert "interNodeTLSEnabled in" in refusal(config(files, remote))


def test_a_cloud_of_several_nodes_in_config_json(files):
    several = {"layerwiseDisaggregated": {SEVERAL: True}}
    assert load(config(files, layerwise("master"), several)).nodes == 1
    file = config(files, layerwise("slave"), several)
    assert refusal(file).startswith(f"{SEVERAL} in {file} is true, but nothing names the nodes")
    cloud = load(file, MASTER, rank_table=files.table())
    assert (cloud.role, cloud.nodes, cloud.listen) == ("cloud", 2, "127.0.0.1:2120")


def test_flat_maps_make_a_pair_with_a_cloud_of_three_nodes(files):
    both = {
        "layerwiseDisaggregated": "true",
        SEVERAL: "true",
        "slaveIPs": "127.0.0.5,127.0.0.6,::1",
    }
    both["models"] = json.dumps({"startLayerNum": 4})
    edge = load(files.flat(**both, **ONE_NODE, layerwiseDisaggregatedRoleType="master"))
    assert (edge.role, edge.cloud, edge.first_layers) == ("edge", "127.0.0.5:2120", 4)
    both |= {"layerwiseDisaggregatedRoleType": "slave"}
    first = load(
        files.flat(**both, globalRankIds="0,1", layerwiseDisaggregatedMultiNodesMaster="1")
    )
    last = load(files.flat(**both, layerwiseDisaggregatedMultiNodesMaster="false"))
    assert (first.role, first.nodes, first.node_rank, first.listen) == ("cloud", 3, 0, edge.cloud)
    assert (last.node_rank, last.listen, last.master) == (2, "[::1]:2120", edge.cloud)


@pytest.mark.parametrize(
    ("server", "text"),
    [
        (layerwise("edge"), "is 'edge'; it must be 'master' for the edge"),
        (layerwise("master") | {"inferMode": "dmi"}, "and inferMode each give the instance a role"),
        (layerwise("master", []), "an edge needs a cloud"),
    ],
)
def test_a_role_that_cannot_work_is_refused(files, server, text):
    (problem,) = refusal(config(files, server)).splitlines()
    assert text in problem


@pytest.mark.parametrize(
    ("given", "role"), [("prefill", "prefill"), ("decoder", "decode"), ("flex", "standard")]
)
def test_a_flat_map_names_the_phase(files, given, role):
    assert load(files.flat(is_dmi_infer="1", role=given)).role == role


def test_dmi_leaves_the_role_open_and_sets_the_timeouts(files):
    file = files.config(inferMode="dmi", kv_trans_timeout=7, kv_link_timeout="900")
    settings, (note,) = load(file), sources_of(file).notes
    assert (settings.role, settings.kv_pull_timeout, settings.kv_link_timeout) == (
        "standard",
        7,
        900,
    )
    assert "`stepring role`" in note
    assert not sources_of(file, role="decode").notes
