"""What a model's files say reaches a request, through a daemon and its gateway."""

import json

import pytest
from transformers import AutoTokenizer

from tests.checkpoints import tiny_checkpoint
from tests.daemon import EXEC, run_daemon
from tests.reference import Reference
from tests.stepring.gateway.support import NAME, run_gateway
from tests.tokenizer_files import TEMPLATE, settings, write

PROMPT, ENDING_PROMPT = "Hello", "Goodbye"
DEFAULTS = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.3}
MAX_NEW_TOKENS = 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has no tokenizer.json, and only its tokenizer names the end token that it writes."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("files"), "llama", eos_token_id=600)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    written = Reference(folder).greedy(tokenizer.encode(ENDING_PROMPT), 16)
    end = next(id_ for id_ in written[2:] if id_ >= 256 and id_ not in written[:2])
    vocab = {"<|turn_end|>" if id_ == end else t: id_ for t, id_ in tokenizer.get_vocab().items()}
    (folder / "tokenizer.json").unlink()
    # Larger than a message on the fork server's socket can be.
    config = json.loads((folder / "config.json").read_text()) | {"ignore": ["a_layer"] * 10**5}
    return write(
        folder,
        settings("GPT2Tokenizer", eos_token="<|turn_end|>", chat_template=TEMPLATE)
        | {"vocab.json": vocab, "merges.txt": "#version: 0.2\n", "config.json": config}
        | {"generation_config.json": DEFAULTS | {"max_new_tokens": MAX_NEW_TOKENS}},
    )


@pytest.fixture(scope="module")
def api(folder):
    with (
        run_daemon(folder, model_name=NAME, kv_blocks=64) as daemon,
        run_gateway([daemon.address]) as api,
    ):
        yield api


def complete(api, prompt=PROMPT, **fields):
    body = {"model": NAME, "prompt": prompt, "seed": 1, "ignore_eos": True, **fields}
    status, answer = api.fetch("/v1/completions", body)
    assert status == 200, answer
    return answer["choices"][0]["text"], answer["usage"]["completion_tokens"]


def test_the_tokenizers_end_token_ends_the_text(api, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    written = Reference(folder).greedy(tokenizer.encode(ENDING_PROMPT), 16)
    expected = tokenizer.decode(written[: written.index(tokenizer.eos_token_id)])
    [choice] = api.complete(ENDING_PROMPT, 16, extra_body={"repetition_penalty": 1}).choices
    assert (choice.text, choice.finish_reason) == (expected, "stop")


def test_generation_config_fills_in_only_what_a_request_leaves_out(api):
    left_out = complete(api)
    assert left_out == complete(api, **DEFAULTS, max_tokens=MAX_NEW_TOKENS)
    assert left_out == complete(api, temperature=None)
    for given in {"temperature": 1}, {"top_k": 0}, {"top_p": 0.3}, {"repetition_penalty": 1}:
        assert complete(api, **given, max_tokens=60) != complete(api, max_tokens=60), given


def test_the_default_length_is_cut_to_what_fits(api):
    assert complete(api, [5] * 509)[1] == 3
    chat = {"model": NAME, "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
    assert api.fetch("/v1/chat/completions", chat)[1]["usage"]["completion_tokens"] == 20


def test_a_tokenizer_in_python_brings_a_client_no_torch(tmp_path):
    folder = write(tiny_checkpoint(tmp_path, "llama", vocab_size=384), settings("ByT5Tokenizer"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with run_daemon(folder, kv_blocks=4) as daemon:
        flags = "--max-tokens=8", "--ignore-eos", "--json", PROMPT
        done = daemon.cli("generate", *flags, env={"PYTHONPROFILEIMPORTTIME": "1"}, command=EXEC)
    ids = Reference(folder).greedy(tokenizer.encode(PROMPT), 8)
    answer = json.loads(done.stdout)
    assert answer["token_ids"] == ids
    assert answer["text"] == tokenizer.decode(ids, skip_special_tokens=True)
    assert " torch._C" not in done.stderr
    assert " transformers.utils" in done.stderr
