"""The model's numbers, end tokens and sampling defaults, and what a bad file leads to."""

import errno
import json
import os
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer

from executor.errors import ConfigError, Fault
from stepring.v1.executor_pb2 import SamplingDefaults
from tests.resolved import read_model
from tests.tokenizer_files import byte_level, config, settings, write

GEMMA_3 = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "eos_token_id": [1, 106],
    "torch_dtype": "bfloat16",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    },
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
WHOLE = config() | {"tokenizer.json": byte_level()} | settings()


def test_a_nested_config_has_its_classs_defaults(tmp_path):
    model = read_model(write(tmp_path, {"config.json": GEMMA_3}))
    text = AutoConfig.from_pretrained(tmp_path).get_text_config()
    assert model.max_model_len == text.max_position_embeddings == 131072
    assert (model.vocab_size, model.shape.heads) == (text.vocab_size, text.num_attention_heads)
    assert (model.config["num_hidden_layers"], model.config["dtype"]) == (34, "bfloat16")
    assert (model.architecture, model.eos_token_ids) == (GEMMA_3["architectures"][0], (1, 106))


@pytest.mark.parametrize(
    ("files", "overrides", "length"),
    [
        (config(), {}, 2048),
        (config("gpt2", n_positions=77), {}, 77),
        (config(max_position_embeddings=128, rope_scaling=YARN), {}, 400),
        (config(max_position_embeddings=9, rope_scaling={"type": "linear", "factor": 2.0}), {}, 18),
        (config(max_position_embeddings=128), {"max_position_embeddings": 256}, 256),
        (config(max_position_embeddings=128), {"rope_scaling": YARN}, 400),
        (config(max_position_embeddings=128), {"rope_parameters": YARN}, 400),
        ({"config.json": GEMMA_3}, {"text_config": {"max_position_embeddings": 99}}, 99),
        (config("unheard_of", text_config={"vocab_size": 9, "max_position_embeddings": 8}), {}, 8),
        (WHOLE | config("bloom") | settings(model_max_length=55), {}, 55),
    ],
)
def test_the_length_limit(tmp_path, files, overrides, length):
    options = json.dumps({"hf_overrides": overrides})
    assert read_model(write(tmp_path, files), backend_options=options).max_model_len == length


def test_the_config_does_not_say_where_it_lies(tmp_path):
    here, there = (write(tmp_path / name, {"config.json": GEMMA_3}) for name in "ab")
    assert read_model(here).config == read_model(there).config


@pytest.mark.parametrize(
    ("in_config", "in_generation", "in_tokenizer", "expected"),
    [
        ({"eos_token_id": 7}, {"eos_token_id": [8, 9, 5000]}, {"eos_token": "</s>"}, {1, 7, 8, 9}),
        ({"eos_token_id": None}, None, {"eos_token": "<s>"}, {0}),
        ({}, None, {}, {2}),
        ({}, {"eos_token_id": 8}, {}, {8}),
    ],
)
def test_end_tokens(tmp_path, in_config, in_generation, in_tokenizer, expected):
    files = WHOLE | config(**in_config) | settings(**in_tokenizer)
    if in_generation:
        files["generation_config.json"] = in_generation
    assert set(read_model(write(tmp_path, files)).eos_token_ids) == expected


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"eos_token_id": 1}, {}),
        (
            {"temperature": 0.6, "top_k": 20, "top_p": 1},
            {"temperature": 0.6, "top_k": 20, "top_p": 1},
        ),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"max_new_tokens": 9, "stop_strings": "\n"}, {"max_tokens": 9, "stop": ["\n"]}),
        ({"presence_penalty": 1.5, "top_p": 7}, {"presence_penalty": 1.5}),
    ],
)
def test_sampling_defaults(tmp_path, stored, expected):
    model = read_model(write(tmp_path, WHOLE | {"generation_config.json": stored}))
    assert model.tokenizer.defaults == SamplingDefaults(**expected)
    assert bool(model.notes) == (stored.get("top_p") == 7)


@pytest.mark.parametrize("name", [*WHOLE, "generation_config.json"])
@pytest.mark.parametrize("content", [b"{", b"[]", b"\xff\xff"])
def test_a_malformed_file_is_named(tmp_path, name, content):
    with pytest.raises(ConfigError, match=f"{tmp_path / name} (is not|must hold)"):
        read_model(write(tmp_path, WHOLE | {name: content}))


def test_a_chat_template_without_a_name_is_refused(tmp_path):
    damaged = {"tokenizer_config.json": {"chat_template": [{"template": "x"}]}}
    with pytest.raises(ConfigError, match=r"the tokenizer in .*chat_template"):
        read_model(write(tmp_path, WHOLE | damaged))


def test_a_link_to_nothing_is_not_taken_for_no_file(tmp_path):
    (write(tmp_path, WHOLE) / "chat_template.jinja").symlink_to("gone")
    with pytest.raises(ConfigError, match=r"chat_template\.jinja: No such file"):
        read_model(tmp_path)


@pytest.mark.parametrize(
    ("number", "exit_code"),
    [(errno.EACCES, 78), (errno.EIO, 1), (errno.ENOMEM, 1), (errno.ESTALE, 1)],
)
@pytest.mark.parametrize("reader", [(Path, "read_bytes"), (AutoTokenizer, "from_pretrained")])
def test_only_a_lasting_error_is_a_config_error(tmp_path, monkeypatch, reader, number, exit_code):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    write(tmp_path, WHOLE)
    monkeypatch.setattr(*reader, fail)
    with pytest.raises(Fault, match=os.strerror(number)) as caught:
        read_model(tmp_path)
    assert caught.value.exit_code == exit_code
