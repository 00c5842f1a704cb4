"""A client's tokens, chats and text are transformers' own, for each kind of file."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, dynamic_module_utils

from stepring import StepringError, TextCodec
from stepring.clean_up import StreamingCleanUp
from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import smollm2, tiny_checkpoint
from tests.daemon import run_daemon
from tests.resolved import read_model
from tests.tokenizer_files import (
    CHATS,
    CORPUS,
    TEMPLATE,
    TURNS,
    assert_as_transformers,
    byte_level,
    config,
    llama_2,
    settings,
    vocab_and_merges,
    write,
)

SIZE = byte_level().get_vocab_size()
TOOLS = {"tools": [{"name": "météo", "b": 1, "a": "<b>"}]}
REMOTE_CODE = """
from transformers import PythonBackend

class Letters(PythonBackend):
    vocab_size = 128

    def get_vocab(self):
        return {chr(id_): id_ for id_ in range(128)} | self.added_tokens_encoder

    def _tokenize(self, text):
        return [letter for letter in text.swapcase() if letter.isascii()]

    def _convert_token_to_id(self, token):
        return ord(token) if len(token) == 1 else None

    def _convert_id_to_token(self, id_):
        return chr(id_)

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens)
"""


def from_training():
    tokenizer = byte_level()
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=16, pad_token="</s>", pad_id=1)
    return tokenizer


def unigram():
    pieces = ["<unk>", "▁", *sorted(set("".join(CORPUS)) - {" "})]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


def plain(**keys):
    return config() | {"tokenizer.json": byte_level()} | settings(**keys)


def with_llama_2(tokenizer_class="LlamaTokenizer", **keys):
    return config() | {"tokenizer.json": llama_2()} | settings(tokenizer_class, **keys)


FOLDERS = {
    "vocab.json and merges.txt": config("gpt2") | vocab_and_merges(),
    "add_bos_token": config("gpt2")
    | vocab_and_merges()
    | settings("GPT2Tokenizer", add_bos_token=True, bos_token="<s>"),
    "add_bos_token against tokenizer.json": plain(add_bos_token=False, bos_token="<s>")
    | {"tokenizer.json": byte_level("<s> $A")},
    "add_prefix_space": config("gpt2")
    | {"tokenizer.json": byte_level()}
    | settings("GPT2Tokenizer", add_prefix_space=True),
    "added tokens in tokenizer_config.json": plain(
        added_tokens_decoder={
            SIZE: {"content": "<|extra|>", "special": True, "lstrip": True},
            SIZE + 1: {"content": "[NEW]", "special": False},
        }
    ),
    "added_tokens.json": plain() | {"added_tokens.json": {"[NEW]": SIZE}},
    "special_tokens_map.json": plain(chat_template="{{ bos_token }}" + TURNS + "{{ eos_token }}")
    | {"special_tokens_map.json": {"bos_token": "<s>", "eos_token": {"content": "<|extra|>"}}},
    "a class's own special tokens": with_llama_2(chat_template="{{ bos_token }}" + TURNS),
    "extra special tokens": plain(
        extra_special_tokens={"image_token": "<|extra|>"}, chat_template="{{ image_token }}" + TURNS
    ),
    "a class's own normalizer": config("qwen2")
    | {"tokenizer.json": byte_level()}
    | settings("Qwen2Tokenizer"),
    "no class named": config("qwen2") | {"tokenizer.json": byte_level()},
    "a class's own pre-tokenizer": with_llama_2(legacy=False),
    "no prefix space": with_llama_2(add_prefix_space=False),
    "clean_up_tokenization_spaces": plain(clean_up_tokenization_spaces=True),
    "clean_up_tokenization_spaces without BPE": plain(clean_up_tokenization_spaces=True)
    | {"tokenizer.json": unigram()},
    "split_special_tokens": plain(split_special_tokens=True, chat_template=TEMPLATE),
    "truncation and padding": plain() | {"tokenizer.json": from_training()},
    "chat_template.jinja": plain(chat_template="old") | {"chat_template.jinja": TEMPLATE},
}
IN_PYTHON = {
    "no Rust backend": config() | settings("ByT5Tokenizer", chat_template=TEMPLATE),
    "a class's own encode": with_llama_2("CodeLlamaTokenizer", fill_token="[NEW]"),
}
TEMPLATES = {
    "generation": "{% for m in messages %}\n  {% generation %}{{ m.content }}\n"
    "{% set x = 1 %}{%- endgeneration %}{{ x }}|{% endfor %}",
    "None": "{{ tools is none }}{{ documents is defined }}{{ documents }}" + TURNS,
    "tojson": "{{ tools | tojson }}{{ tools | tojson(true, 2, sort_keys=true) }}" + TURNS,
    "loops": "{% for m in messages %}{% if loop.index > 9 %}{% break %}{% endif %}"
    "{{ m.reasoning_content }}{{ m.content | trim }};{% endfor %}{{ strftime_now(format='%Y') }}",
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_files(tmp_path, kind):
    model = assert_as_transformers(write(tmp_path, FOLDERS[kind]))
    assert not model.tokenizer.files, "a client should need no transformers for it"


@pytest.mark.parametrize("kind", IN_PYTHON)
def test_a_tokenizer_that_is_python_code(tmp_path, kind):
    assert assert_as_transformers(write(tmp_path, IN_PYTHON[kind])).tokenizer.files


def test_special_tokens_that_a_message_may_not_write(tmp_path):
    assert_as_transformers(
        write(tmp_path, plain(sanitize_control_tokens=True, chat_template=TURNS))
    )


def test_a_models_own_code_runs_only_where_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    auto_map = {"AutoTokenizer": ["letters.Letters", None]}
    files = config("unheard_of", max_position_embeddings=64) | {"letters.py": REMOTE_CODE}
    write(tmp_path, files | settings("Letters", auto_map=auto_map, chat_template=TEMPLATE))
    assert "trust_remote_code" in read_model(tmp_path).no_tokenizer
    model = assert_as_transformers(tmp_path, trusted=True)
    with pytest.raises(StepringError, match="--trust-remote-code"):
        TextCodec(model.tokenizer)


def test_the_torch_backend_can_trust_a_tokenizers_code(tmp_path):
    own = settings("Letters", auto_map={"AutoTokenizer": ["letters.Letters", None]})
    write(tiny_checkpoint(tmp_path, "llama"), own | {"letters.py": REMOTE_CODE})
    (tmp_path / "tokenizer.json").unlink()
    trusting = {"backend": "torch", "backend_options": {"trust_remote_code": True}}
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    with run_daemon(tmp_path, env=env, kv_blocks=4, **trusting) as daemon:
        assert daemon.client.tokenizer().remote_code


def test_a_daemons_files_stay_in_their_folder(tmp_path):
    with pytest.raises(StepringError, match="no name of a file"):
        TextCodec(pb.Tokenizer(files={str(tmp_path / "escaped"): b""}))
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("kind", TEMPLATES)
def test_templates(tmp_path, kind):
    variables = {}, TOOLS, {"documents": [{"text": "a"}]}, {"continue_final_message": True}
    assert_as_transformers(write(tmp_path, plain(chat_template=TEMPLATES[kind])), variables)


@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates(tmp_path, in_files):
    named = {"tool_use": "{{ tools }}" + TURNS, "rag": "rag" + TURNS}
    if in_files:
        files = {f"additional_chat_templates/{name}.jinja": text for name, text in named.items()}
        files |= plain() | {"chat_template.jinja": TEMPLATE}
    else:
        named["default"] = TEMPLATE
        files = plain(chat_template=[{"name": n, "template": t} for n, t in named.items()])
    model = assert_as_transformers(write(tmp_path, files), [{}, TOOLS, {"chat_template": "rag"}])
    with pytest.raises(StepringError, match="only those named default, rag, tool_use"):
        TextCodec(model.tokenizer).render_chat(CHATS[0], {"chat_template": "{{ 7 * 7 }}"})


def test_a_processors_template(tmp_path):
    write(tmp_path, plain() | {"chat_template.json": {"chat_template": TEMPLATE}})
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        CHATS[0], chat_template=TEMPLATE, add_generation_prompt=True, return_dict=False
    )
    assert TextCodec(read_model(tmp_path).tokenizer).encode_chat(CHATS[0]) == expected


@pytest.mark.parametrize("files", [{}, settings("LlamaTokenizer"), settings()])
def test_no_vocabulary_is_made_up(tmp_path, files):
    model = read_model(write(tmp_path, config() | files))
    assert model.no_tokenizer
    assert model.tokenizer == pb.Tokenizer()


def test_smollm2():
    assert_as_transformers(smollm2())


def test_streamed_text_is_cleaned_up_as_the_whole_is():
    pieces = [*" .?,'nmsvretx", " ", " '", " n't", " " * 40]
    for rng in map(random.Random, range(2000)):
        parts, stream = rng.choices(pieces, k=14), StreamingCleanUp()
        expected = PreTrainedTokenizerBase.clean_up_tokenization(None, "".join(parts))
        assert "".join(map(stream, parts[:-1])) + stream.flush(parts[-1]) == expected
