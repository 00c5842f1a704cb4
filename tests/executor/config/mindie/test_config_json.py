import json

import pytest

from executor.config.settings import Settings
from executor.config.topology import Shape, make_topology
from tests.executor.config.mindie.support import GONE, MASTER, load, refusal, sources_of

DENSE, MOE = Shape(heads=8), Shape(heads=8, experts=8)


def test_every_key_becomes_its_setting(files):
    assert load(files.config()) == Settings(
        model="/no/such/weights",
        model_name="chat",
        device_ids=(4, 5, 6, 7),
        tp=4,
        ep=1,
        block_size=32,
        memory_fraction=0.8,
        swap_gib=2,
        max_model_len=256,
        max_step_tokens=512,
        max_step_sequences=24,
    )


def test_memory_keeps_mindies_defaults(files):
    share = {"NPU_MEMORY_FRACTION": "0.92"}
    assert load(files.config(), share).memory_fraction == 0.92
    assert load(files.config(), share, memory_fraction="0.5").memory_fraction == 0.5
    assert "NPU_MEMORY_FRACTION: " in refusal(files.config(), {"NPU_MEMORY_FRACTION": "92"})
    assert load(None, share, model="m").memory_fraction is None
    fixed = load(files.config(npuMemSize=6, cacheBlockSize=GONE), share)
    assert (fixed.kv_gib, fixed.memory_fraction, fixed.block_size) == (6, None, 128)


@pytest.mark.parametrize(
    ("keys", "shape", "sizes"),
    [
        ({}, DENSE, (4, 1, 1, 1, 1, 1)),
        ({"tp": -1, "dp": "-1", "moe_ep": -1}, DENSE, (4, 1, 1, 1, 1, 1)),
        ({"dp": 2}, DENSE, (2, 2, 1, 1, 1, 1)),
        ({"cp": 2, "sp": 2}, DENSE, (2, 1, 2, 2, 1, 1)),
        ({"moe_ep": 1, "moe_tp": 4}, DENSE, (4, 1, 1, 1, 1, 1)),
        ({"pp": 2}, DENSE, (2, 1, 1, 1, 1, 1)),
        ({"pp": 2, "moe_tp": 2}, DENSE, (2, 1, 1, 1, 1, 1)),
        ({"pp": 2, "dp": 2}, MOE, (1, 2, 1, 1, 1, 2)),
        ({}, MOE, (4, 1, 1, 1, 1, 4)),
        ({"moe_tp": 4}, MOE, (4, 1, 1, 1, 1, 4)),
        ({"moe_tp": 2}, MOE, (4, 1, 1, 1, 2, 2)),
        ({"dp": 4, "tp": 1, "moe_ep": 4}, MOE, (1, 4, 1, 1, 4, 1)),
    ],
)
def test_unset_sizes_follow_from_the_devices(files, keys, shape, sizes):
    topology = make_topology(load(files.config(**keys)).layout, shape)
    named = dict(zip(("tp", "dp", "cp", "sp", "ep", "etp"), sizes, strict=True))
    assert topology.sizes == named | {"pp": keys.get("pp", 1)}


def test_flags_and_variables_beat_the_file(files):
    file = files.config(npuMemSize=6, tp=4)
    settings = load(file, {"STEPRING_BLOCK_SIZE": "16"}, model="m", kv_blocks="9", tp="2", dp="2")
    assert (settings.model, settings.block_size, settings.tp, settings.dp) == ("m", 16, 2, 2)
    assert (settings.kv_blocks, settings.kv_gib) == (9, None)
    assert load(files.config(), device_ids="0,1").tp == 2
    assert load(files.config(), etp="2").ep is None


def test_a_flag_may_take_fewer_devices_but_not_more(files):
    assert load(files.config(), tp="2").device_ids == (4, 5)
    assert "takes only [4, 5] of the 4 devices" in sources_of(files.config(), tp="2").notes[0]
    assert "must equal the 4 devices of npuDeviceIds" in refusal(files.config(), tp="8")


def test_either_key_is_enough_for_the_devices(files):
    assert load(files.config(npuDeviceIds=GONE)).device_ids == (0, 1, 2, 3)
    assert load(files.config(worldSize=GONE)).device_ids == (4, 5, 6, 7)


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({"worldSize": 2}, "worldSize in {} is 2, but npuDeviceIds has 4"),
        ({"worldSize": True}, "worldSize in {}: must be a number"),
        ({"worldSize": 2**31 - 1, "npuDeviceIds": GONE}, "devices of worldSize in {}"),
        ({"worldSize": GONE, "npuDeviceIds": GONE}, "{} needs a value for BackendConfig.npuDev"),
        ({"npuDeviceIds": [[0, 1, 1, 2]]}, "device_ids is npuDeviceIds in {}"),
        ({"npuDeviceIds": [[0, 1], [2, 3]]}, "npuDeviceIds in {} has 2 lists"),
        ({"npuDeviceIds": [[]]}, "npuDeviceIds in {}: "),
        ({"modelInstanceNumber": 2}, "modelInstanceNumber in {} is 2"),
        ({"ModelConfig": [{}, {}]}, "ModelConfig in {} has 2 entries"),
        ({"ModelConfig": []}, "{} needs a value for BackendConfig.ModelDeployConfig.ModelConfig"),
        ({"ModelConfig": {"tp": 1}}, "ModelConfig in {} must be a list of objects"),
        ({"ScheduleConfig": 3}, "ScheduleConfig in {} must be an object"),
        ({"modelWeightPath": GONE}, "ModelConfig[0].modelWeightPath"),
        ({"modelInstanceType": "StandardMock"}, "modelInstanceType in {} is 'StandardMock'"),
        ({"npuMemSize": 0}, "npuMemSize in {}: Input should be greater than 0"),
        ({"cpuMemSize": "5GB"}, "cpuMemSize in {}: "),
        ({"tp": 2}, "must equal the 4 devices of npuDeviceIds in {}, as it would with dp 2"),
        ({"dp": 3}, "dp 3 x cp 1 must divide the 4 devices"),
        ({"tp": float("nan")}, "tp in {}: "),
        ({"tp": 2.5}, "tp in {}: "),
        ({"moe_ep": 3, "moe_tp": 2}, "ep is moe_ep in {}; etp is moe_tp in {}"),
        ({"pp": 5}, "pp is pp in {}"),
        ({"layerwiseDisaggregated": True}, "{} needs a value for ServerConfig.layerwiseDisagg"),
        ({"inferMode": "pd"}, "inferMode in {} is 'pd', not 'standard' or 'dmi'"),
        ({"multiNodesInferEnabled": True}, "multiNodesInferEnabled in {} is true, but nothing"),
    ],
)
def test_a_problem_names_the_key_and_the_file(files, keys, text):
    file = files.config(**keys)
    (problem,) = refusal(file).splitlines()
    assert text.replace("{}", file) in problem


def test_all_problems_come_at_once(files):
    file = files.config(worldSize=3, maxSeqLen="long", inferMode="pd", cacheBlockSize=0)
    names = {problem.split()[0] for problem in refusal(file).splitlines()}
    assert names == {"worldSize", "maxSeqLen", "inferMode", "cacheBlockSize"}


def test_each_key_is_used_or_not(files):
    (file,) = sources_of(files.config(later={"release": [1]}), block_size="16").files
    assert {key.rpartition(".")[2] for key in file.unused} == {
        *("Version", "port", "httpsEnabled", "backendType", "maxIterTimes", "release"),
        *("multiNodesInferPort", "interNodeTLSEnabled", "interNodeTlsCaPath"),
        *("interNodeTlsCaFiles", "interNodeTlsCert", "interNodeTlsPk", "cacheBlockSize"),
    }
    assert file.overridden == {"BackendConfig.ScheduleConfig.cacheBlockSize": "--block-size"}
    assert sorted(file.used + file.unused) == sorted(file.keys)


def test_a_size_in_the_wrong_place_is_pointed_out(files):
    content = files.sample("config.json")
    content["BackendConfig"]["ModelDeployConfig"]["dp"] = 2
    (note,) = sources_of(files.write("config.json", content)).notes
    assert "ModelDeployConfig.dp in" in note
    assert note.endswith("ModelConfig[0].dp")


def test_a_batch_size_past_the_limit_is_lowered_with_a_note(files):
    file = files.config(maxBatchSize=5000)
    assert load(file).max_step_sequences == 2048
    assert "maxBatchSize" in sources_of(file).notes[0]


def test_nodes_may_come_from_flags(files):
    settings = load(files.cluster(), nodes="2", node_rank="1", master="127.0.0.1:9")
    assert (settings.tp, settings.device_ids, settings.master) == (8, (4, 5, 6, 7), "127.0.0.1:9")


def test_tls_paths_start_at_mindies_installation(files, tmp_path):
    file, table = files.cluster(interNodeTLSEnabled=True), files.table()
    in_conf = files.write("conf/config.json", (tmp_path / "config.json").read_bytes())
    for config, environ, home in [
        (file, {}, tmp_path),
        (in_conf, {}, tmp_path),
        (in_conf, {"MIES_INSTALL_PATH": "/opt/mindie"}, "/opt/mindie"),
    ]:
        tls = load(config, MASTER | environ, rank_table=table).tls
        assert (tls.cert, tls.key) == (f"{home}/tls/node.pem", f"{home}/tls/node.key")
        assert tls.ca == f"{home}/tls/authority/ca.pem"


def test_flags_beat_the_files_tls(files):
    table = files.table()
    file = files.cluster(interNodeTLSEnabled=True, interNodeTlsCaFiles=["a.pem", "b.pem"])
    assert "interNodeTlsCaFiles" in refusal(file, MASTER, rank_table=table)
    assert load(file, MASTER, rank_table=table, tls_ca="both.pem").tls.ca == "both.pem"
    assert load(file, MASTER, rank_table=table, insecure=True).tls is None


def test_tls_turned_off_is_no_consent_to_an_open_port(files):
    file, table = files.cluster(), files.table(hosts=["203.0.113.1", "203.0.113.2"])
    (problem,) = refusal(file, rank_table=table, node_rank="1").splitlines()
    assert problem.startswith(f"interNodeTLSEnabled in {file} is off")
    assert "--insecure" in problem
    assert load(file, {"STEPRING_INSECURE": "1"}, rank_table=table, node_rank="1").insecure


def test_revocation_lists_are_not_dropped_in_silence(files):
    content = files.sample("config.json")
    content["BackendConfig"] |= {"multiNodesInferEnabled": True, "interNodeTlsCrlFiles": ["c.pem"]}
    sources = sources_of(files.write("config.json", content), MASTER, rank_table=files.table())
    assert any("reads no revocation lists" in note for note in sources.notes)


@pytest.mark.parametrize(
    ("params", "flags", "expected"),
    [
        ({"plugin_type": "mtp", "num_speculative_tokens": 2}, {}, ("mtp", 2)),
        ({"plugin_type": "prefix_cache, mtp", "num_speculative_tokens": 1}, {}, ("mtp", 1)),
        ({"plugin_type": "memory_decoding", "decoding_length": 24}, {}, ("ngram", 16)),
        ({"plugin_type": "la", "level": 4, "window": 5}, {}, ("ngram", None)),
        ({"plugin_type": "splitfuse"}, {}, (None, None)),
        ({"plugin_type": "mtp", "num_speculative_tokens": 1}, {"speculate": "off"}, ("off", None)),
        ({"plugin_type": "mtp"}, {"backend": "torch"}, (None, None)),
    ],
)
def test_plugins_that_speculate_are_translated(files, params, flags, expected):
    for write in files.config, files.flat:
        settings = load(write(plugin_params=json.dumps(params)), **flags)
        assert (settings.speculate, settings.draft_tokens) == expected


def test_two_plugins_that_speculate_are_refused(files):
    file = files.config(plugin_params='{"plugin_type": "mtp,la"}')
    assert "turns on both mtp and la" in refusal(file)
