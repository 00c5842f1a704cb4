import pytest

from executor.config.load import load_settings
from executor.config.settings import Settings
from executor.errors import ConfigError
from tests.daemon import ROOT, cli


def problems_of(flags=(), environ=(), file=None):
    with pytest.raises(ConfigError) as error:
        load_settings({"model": "m"} | dict(flags), dict(environ), file and str(file))
    return "\n".join(error.value.problems)


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    file = tmp_path / "a.toml"
    file.write_text('model = "m"\nkv_blocks = 1\nblock-size = 1\nswap_gib = 1\n')
    environ = {"STEPRING_CONFIG": str(file), "STEPRING_KV_BLOCKS": "2", "STEPRING_BLOCK_SIZE": "2"}
    settings = load_settings({"kv_blocks": "3"}, environ)
    assert (settings.kv_blocks, settings.block_size, settings.swap_gib) == (3, 2, 1)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    file = tmp_path / "a.toml"
    file.write_bytes(b'\xef\xbb\xbfmodel = "m"\r\ntp = "2"\r\ndevice_ids = "3, 4"\r\n')
    assert load_settings({}, {}, str(file)) == Settings(model="m", tp=2, device_ids=(3, 4))


@pytest.mark.parametrize("ids", ["3", '"3"', "[3]", '"3,"', '[" 3"]'])
def test_ways_to_write_one_device(tmp_path, ids):
    (tmp_path / "a.toml").write_text(f"device_ids = {ids}")
    assert load_settings({"model": "m"}, {}, str(tmp_path / "a.toml")).device_ids == (3,)


def test_an_empty_file_is_named(tmp_path):
    (tmp_path / "a.toml").touch()
    with pytest.raises(ConfigError, match=r"or set model in .*a\.toml"):
        load_settings({}, {}, str(tmp_path / "a.toml"))


def test_the_stronger_source_sizes_the_kv_cache():
    settings = load_settings({"model": "m", "kv_blocks": "8"}, {"STEPRING_KV_GIB": "1"})
    assert (settings.kv_blocks, settings.kv_gib) == (8, None)
    assert "set only one" in problems_of({"kv_blocks": "8", "kv_gib": "1"})


def test_a_bad_value_hides_no_other_problem_and_invents_none():
    problems = problems_of({"dtype": "int3", "listen": "0.0.0.0:1", "nodes": "x", "node_rank": "1"})
    assert [each.split(":")[0] for each in problems.splitlines()] == [
        "--dtype",
        "--nodes",
        "listen",
    ]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"kv_block = 1", "is not a setting; the nearest is kv_blocks"),
        (b"kv_blocks = true", "must be a number"),
        (b"kv_blocks = 1\nkv-blocks = 2", "has both kv_blocks and kv-blocks"),
        (b"device = cpu", "is not valid TOML"),
        ("tp = 1\r\ndp =\xa02".encode(), r"line 2, column 5): 'dp =\xa02'"),
        (b"```toml\ntp = 1\n```", "'```toml'"),
        ("tp = 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, text):
    (tmp_path / "a.toml").write_bytes(content)
    assert text in problems_of(file=tmp_path / "a.toml")


def test_all_problems_come_at_once_under_the_users_own_names():
    problems = problems_of(
        {"step_timeout": "nan", "listen": "7650"}, {"STEPRING_DTPYE": "x", "STEPRING_DEVICE": "tpu"}
    )
    for text in ("--step-timeout:", "--listen:", "nearest is STEPRING_DTYPE", "STEPRING_DEVICE:"):
        assert text in problems


def test_the_variables_of_a_kubernetes_service_named_stepring_are_no_mistake():
    links = {
        "STEPRING_SERVICE_HOST": "10.0.0.1",
        "STEPRING_SERVICE_PORT_GRPC": "7650",
        "STEPRING_PORT": "tcp://10.0.0.1:7650",
        "STEPRING_PORT_7650_TCP_ADDR": "10.0.0.1",
        "STEPRING_KV_PORT": "tcp://10.0.0.2:7651",  # of a Service named stepring-kv
    }
    assert load_settings({"model": "m"}, links) == Settings(model="m")
    assert load_settings({"model": "m"}, links | {"STEPRING_KV_PORT": "9"}).kv_port == 9
    assert "STEPRING_PORT is not a setting" in problems_of(environ={"STEPRING_PORT": "7650"})


@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", "node.example:1"])
def test_an_open_address_needs_consent(address):
    assert "--insecure" in problems_of({"listen": address})
    assert load_settings({"model": "m", "listen": address, "insecure": True}, {}).listen == address


def test_a_misspelt_flag_is_a_config_error():
    served = cli("serve", "--model", "m", "--kv-block", "4")
    assert served.returncode == 78
    assert served.stderr == "stepring serve: --kv-block is not a flag; the nearest is --kv-blocks\n"


def test_the_manual_lists_every_setting():
    manual = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in Settings.model_fields if f"`{key}`" not in manual] == []


def test_the_manual_has_every_default():
    lines = (ROOT / "docs/configuration.md").read_text().splitlines()
    rows = dict(line.split(" | ")[:2] for line in lines if line.startswith("| `"))
    for key, field in Settings.model_fields.items():
        if isinstance(field.default, int | float | str):
            assert rows[f"| `{key}`"] == f"`{str(field.default).lower()}`", key


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ({"speculate": "eagle"}, "set --draft-model"),
        ({"draft_model": "d"}, "only --speculate eagle and --speculate draft take a model"),
        ({"speculate": "ngram", "role": "cloud"}, "--role cloud does not support speculation"),
    ],
)
def test_speculation_that_lacks_something_is_refused(flags, text):
    assert text in problems_of(flags)
