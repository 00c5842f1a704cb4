"""Files that need this environment's packages: SentencePiece, tiktoken, mistral-common and vLLM."""

import base64
import hashlib
import io
import json
from urllib.parse import urlparse

import sentencepiece
import torch
import transformers
from safetensors.torch import save_file

from tests.daemon import EXEC, cli, generate, run_daemon
from tests.executor.test_startup import hub
from tests.tokenizer_files import (
    CHATS,
    CORPUS,
    TEMPLATE,
    assert_as_transformers,
    config,
    settings,
    write,
)

VLLM = {"backend": "vllm", "device": "cpu"}
COMMIT = "1" * 40
RANKED = [*(bytes([byte]) for byte in range(256)), b"ll", b"He", b" w", b"or"]
REMOTE_CONFIG = """
import torch
from transformers import LlamaConfig

class HomeConfig(LlamaConfig):
    model_type = "home"
    max_position_embeddings: int = int(torch.tensor(77))
"""


def sentencepiece_model(kind):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type=kind,
        vocab_size=330,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
    )
    return model.getvalue()


def test_sentencepiece_without_tokenizer_json(tmp_path):
    files = settings("LlamaTokenizer", add_bos_token=True, chat_template=TEMPLATE)
    files |= config() | {"tokenizer.model": sentencepiece_model("bpe")}
    assert not assert_as_transformers(write(tmp_path, files)).tokenizer.files


def test_sentencepiece_without_a_rust_backend(tmp_path):
    files = config("gpt-sw3") | settings("GPTSw3Tokenizer", chat_template=TEMPLATE)
    files["spiece.model"] = sentencepiece_model("unigram")
    assert assert_as_transformers(write(tmp_path, files)).tokenizer.files


def test_tiktoken_without_tokenizer_json(tmp_path):
    lines = (base64.b64encode(token) + b" %d\n" % rank for rank, token in enumerate(RANKED))
    files = config() | settings(eos_token="<|end|>") | {"tiktoken.model": b"".join(lines)}
    assert not assert_as_transformers(write(tmp_path, files)).tokenizer.files


def test_mistrals_tekken(tmp_path):
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(RANKED)
    ]
    sizes = {"default_vocab_size": len(vocab) + 100, "default_num_special_tokens": 100}
    about = {"pattern": r" ?\w+|\s|[^\w\s]", "num_vocab_tokens": len(vocab), "version": "v3"}
    files = config("mistral") | {"tekken.json": {"config": about | sizes, "vocab": vocab}}
    chats = [CHATS[0], [{"role": "user", "content": "[INST] is only text"}]]
    assert assert_as_transformers(write(tmp_path, files), chats=chats).tokenizer.files


def test_gemma_3_whose_config_leaves_its_sizes_to_the_class(tmp_path):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    text = small | {"head_dim": 32, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    text |= {"model_type": "gemma3_text", "sliding_window_pattern": 2, "initializer_range": 0.5}
    vision = small | {"model_type": "siglip_vision_model", "num_attention_heads": 2}
    stored = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3"}
    files = {"config.json": stored | {"text_config": text, "vision_config": vision}}
    torch.manual_seed(0)
    loaded = transformers.AutoConfig.from_pretrained(write(tmp_path, files))
    model = transformers.Gemma3ForConditionalGeneration(loaded).eval()
    on_the_hub = {
        name.removeprefix("model.").replace("language_model", "language_model.model"): tensor
        for name, tensor in model.state_dict().items()
        if name != "lm_head.weight"
    }
    save_file(on_the_hub, tmp_path / "model.safetensors")
    prompt = list(range(1000, 1020))
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)
    with run_daemon(tmp_path, kv_blocks=4, **VLLM) as daemon:
        info = daemon.client.info().model
        assert (info.vocab_size, info.max_model_len) == (loaded.text_config.vocab_size, 131072)
        assert generate(daemon, [prompt], 4) == [expected[0, len(prompt) :].tolist()]


def test_a_hub_models_own_code_and_templates_are_fetched(tmp_path):
    stored = config("home", architectures=["LlamaForCausalLM"])["config.json"]
    stored["auto_map"] = {"AutoConfig": "home.HomeConfig"}
    wanted = {"config.json": json.dumps(stored), "home.py": REMOTE_CONFIG}
    wanted["additional_chat_templates/rag.jinja"] = "rag"
    others = "onnx/config.json", "a/b.json", "additional_chat_templates2/x.jinja", "a.safetensors"
    files = {name: text.encode() for name, text in (wanted | dict.fromkeys(others, "-")).items()}

    with hub(lambda request: answer_as_hub(request, files)) as endpoint:
        env = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        flags = "--backend-options", json.dumps({"trust_remote_code": True}), "--json"
        checked = cli("check", "--model=a/home", *flags, env=env, command=EXEC)
    assert json.loads(checked.stdout)["max_model_len"] == 77
    snapshot = tmp_path / "hub/models--a--home/snapshots" / COMMIT
    assert {str(p.relative_to(snapshot)) for p in snapshot.rglob("*.*")} == set(wanted)


def answer_as_hub(request, files):
    path = urlparse(request.path).path
    if "/resolve/" in path:
        body = files[path.partition(f"{COMMIT}/")[2]]
    elif "/tree/" in path:
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        body = json.dumps(entries).encode()
    else:
        siblings = [{"rfilename": name} for name in files]
        body = json.dumps({"id": "a/home", "sha": COMMIT, "siblings": siblings}).encode()
    request.send_response(200)
    request.send_header("Content-Length", len(body))
    request.send_header("ETag", hashlib.sha1(body).hexdigest())
    request.send_header("X-Repo-Commit", COMMIT)
    request.end_headers()
    if request.command == "GET":
        request.wfile.write(body)
