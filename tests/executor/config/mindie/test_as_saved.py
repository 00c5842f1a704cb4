"""Files as people save them give the same settings, or a message that names the cause."""

import json
import re
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from executor.errors import ConfigError
from tests.executor.config.mindie.support import FILES, GONE, MASTER, load, refusal, sources_of

SAMPLES = pytest.mark.parametrize("sample", ["config.json", "flat.json", "ranks.json"])
SAME = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "numbers as strings": lambda text: re.sub(r"(?<=[ \[])(-?\d+)", r'"\1"', text).encode(),
    "strings as numbers": lambda text: re.sub(r'"(\d+)"', r"\1", text).encode(),
    "booleans as strings": lambda text: re.sub(r" (true|false)", r' "\1"', text).encode(),
    "padded values": lambda text: re.sub(r': "([^"]*)"', r': " \1 "', text).encode(),
    "spaces in lists": lambda text: re.sub(r"(\d),(\d)", r"\1 , \2", text).encode(),
}
REFUSED = {
    "line 1, column 1: JSON has no comments": lambda text: "// ours\n" + text,
    "line 2, column 1: JSON has no comments": lambda text: text.replace("{\n", "{\n# a\n", 1),
    "no comma after the last item": lambda text: text.rstrip()[:-1] + ",}",
    "straight double quotes": lambda text: text.replace('"', "\u201c", 1),
    "only looks like": lambda text: text.replace(":", "\uff1a", 1),
    "ends too early": lambda text: text.rstrip()[:-1],
}


def arguments(files, sample, data):
    """The name of the file says nothing of its kind."""
    path = files.write("saved.txt", data)
    if sample == "ranks.json":
        return files.cluster(), MASTER | {"RANK_TABLE_FILE": path}
    return path, {}


@SAMPLES
@pytest.mark.parametrize("way", SAME)
def test_the_same_settings(files, sample, way):
    text = (FILES / sample).read_text()
    clean = load(*arguments(files, sample, text.encode()))
    assert load(*arguments(files, sample, SAME[way](text))) == clean


@SAMPLES
@pytest.mark.parametrize("cause", REFUSED)
def test_a_message_with_the_cause(files, sample, cause):
    text = (FILES / sample).read_text()
    damaged = REFUSED[cause](text)
    problem = refusal(*arguments(files, sample, damaged.encode()))
    assert "saved.txt is not valid JSON" in problem
    assert cause in problem


@pytest.mark.parametrize("ids", [[4, 5, 6, 7], "4, 5,6,7,", ["4,5,6,7"], [["4", "5", " 6", 7.0]]])
def test_ways_to_write_the_devices(files, ids):
    assert load(files.config(npuDeviceIds=ids)).device_ids == (4, 5, 6, 7)


def test_a_key_twice_stops_only_a_value_that_is_used_and_differs(files):
    def with_first(pair):
        text = (FILES / "flat.json").read_text().replace("{", "{" + pair + ",")
        return files.write("flat.json", text.encode())

    assert "flat.json occurs twice with different values" in refusal(with_first('"tp": "1"'))
    assert load(with_first('"tp": "2"')).tp == 2
    sources = sources_of(with_first('"executor_type": "other"'))
    assert not sources.problems
    assert "has executor_type twice" in sources.notes[0]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ((FILES / "ranks.json").read_bytes(), "is a rank table; give it with --rank-table"),
        (b'{"architectures": ["LlamaForCausalLM"]}', "a model's folder is given with --model"),
        (b"[{}]", "must hold one JSON object"),
        ('{"model_id": "模型"}'.encode("gbk"), "save it as UTF-8"),
        (b'{"a":' * 100_000, "is not valid JSON"),
    ],
    ids=["rank table", "model", "list", "gbk", "deep"],
)
def test_the_wrong_file(files, content, text):
    (problem,) = refusal(files.write("config.json", content)).splitlines()
    assert text in problem


def test_toml_is_toml_under_any_name(files):
    assert load(files.write("config.json", b"# {/\nmodel = 'm'")).model == "m"


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


ODD = [GONE, None, True, 0, -1, 1, 3, 1.5, 2**70, float("nan"), "", "x", "1,", ":", [], [[]], {}]


@SAMPLES
@settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(data=st.data())
def test_any_value_anywhere_gives_valid_settings_or_a_config_error(files, sample, data):
    content = files.sample(sample)
    for _ in range(2):
        parent, key = data.draw(st.sampled_from(list(places(content))))
        if (value := data.draw(st.sampled_from(ODD))) is GONE:
            del parent[key]
        else:
            parent[key] = json.loads(json.dumps(value))
    with suppress(ConfigError):
        loaded = load(*arguments(files, sample, json.dumps(content).encode()))
        assert type(loaded).model_validate(loaded.model_dump()) == loaded
