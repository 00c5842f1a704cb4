"""Where the ids and the text come from."""

import json

import pytest

from executor.errors import ConfigError
from tests.executor.config.mindie.support import Files, load, refusal, sources_of
from tests.resolved import read_model
from tests.thinking import START, STOP, TEXT, encode, reasoning_checkpoint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return reasoning_checkpoint(tmp_path_factory.mktemp("reasoning"))


def found(folder, **flags):
    return read_model(folder, **flags).thinking


def test_the_tokens_are_found_in_the_tokenizer(folder, tiny_llama):
    thinking = found(folder)
    assert (thinking.start_token_id, thinking.stop_token_id) == (START, STOP)
    assert thinking.early_stop_token_ids[-4:] == encode(folder, "\n</think>\n\n")
    assert found(tiny_llama) is None


def test_other_tokens_can_be_named_and_a_text_gets_the_stop_token_that_it_lacks(tiny_llama):
    thinking = found(tiny_llama, thinking_start="(", thinking_stop=")", early_stopping_text=" so")
    ids = [thinking.start_token_id, thinking.stop_token_id, *thinking.early_stop_token_ids]
    assert ids == encode(tiny_llama, "() so)")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"thinking_start": "<think>"}, "set both or neither"),
        ({"thinking_start": "<think>", "thinking_stop": "</thought>"}, "'</thought>' must be two"),
        ({"thinking_start": "<think>", "thinking_stop": "<think>"}, "two different tokens"),
        ({"early_stopping_text": "x" * 1025}, "at most 1024 characters"),
    ],
)
def test_wrong_settings_are_refused(folder, flags, message):
    with pytest.raises(ConfigError, match=message):
        found(folder, **flags)


def test_the_text_keeps_its_line_breaks_from_every_source(tmp_path):
    files, key = Files(tmp_path), "early_stopping_text"
    models = {"qwen3": {key: TEXT}, "deepseekv2": {"kv_cache_options": {}}}
    toml = files.write("a.toml", f"model = 'm'\n{key} = {json.dumps(TEXT)}".encode())
    for settings in (
        load(None, model="m", early_stopping_text=TEXT),
        load(None, {"STEPRING_EARLY_STOPPING_TEXT": TEXT}, model="m"),
        load(toml),
        load(files.config(models=models)),
        load(files.flat(models=json.dumps(models))),
    ):
        assert settings.early_stopping_text == TEXT
    used = sources_of(files.config(models=models)).files[0].used
    assert any(name.endswith(f"models.qwen3.{key}") for name in used)


def test_two_texts_in_a_mindie_file_are_ambiguous(tmp_path):
    models = {name: {"early_stopping_text": name} for name in ("qwen3", "qwen3_moe")}
    file = Files(tmp_path).config(models=models)
    assert "differ; keep the one for this model" in refusal(file)
    assert load(file, early_stopping_text="mine").early_stopping_text == "mine"
