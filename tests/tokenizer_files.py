"""Tokenizers' files as models have them on the hub, made on the spot, and the check on each."""

import json
import random

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import AutoTokenizer

from stepring import TextCodec
from tests.resolved import read_model

CORPUS = [
    "Hello world , it 's here . Is n't it ? We 've 12345 cats !",
    "def main():\n    return 2024 + 1\n",
    "Grüße, café and 世界 🙂",
]
TEXTS = [
    *CORPUS,
    "",
    " Hello",
    "cafe\u0301 \ufb01n",
    "<s>Hello</s> world<|end|> <|extra|>x[NEW]",
    "a  ' s" + " " * 100 + ". end ",
    "long " * 40,
]
CHATS = [
    [{"role": "user", "content": "Hi {{ 1 + 1 }} é <|end|> "}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hello world ", "thinking": "hm"},
    ],
]
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>\n{% endfor %}"
TEMPLATE = TURNS + "{% if add_generation_prompt %}assistant:{% endif %}"


def write(folder, files):
    """A dict is written as JSON, and a tokenizer as the library saves it."""
    for name, content in files.items():
        if isinstance(content, Tokenizer):
            content = content.to_str()
        elif isinstance(content, dict):
            content = json.dumps(content)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def config(model_type="llama", **keys):
    return {"config.json": {"model_type": model_type, "vocab_size": 1024, **keys}}


def settings(tokenizer_class="TokenizersBackend", **keys):
    return {"tokenizer_config.json": {"tokenizer_class": tokenizer_class, **keys}}


def byte_level(post_processor=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    options = {"special_tokens": ["<s>", "</s>", "<|end|>"], "show_progress": False}
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(CORPUS, BpeTrainer(initial_alphabet=alphabet, **options))
    if post_processor:
        tokenizer.post_processor = processors.TemplateProcessing(
            post_processor, special_tokens=[("<s>", 0)]
        )
    return tokenizer


def vocab_and_merges():
    model = json.loads(byte_level().to_str())["model"]
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    return {"vocab.json": model["vocab"], "merges.txt": "#version: 0.2\n" + merges}


def llama_2():
    """In the layout that transformers 4 saved, which puts a space before every stretch of text."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["▁", *"Helowrd", "▁H", "▁w", "ll"]
    merges = [("▁", "H"), ("▁", "w"), ("l", "l")]
    vocab = {token: id_ for id_, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return tokenizer


def assert_as_transformers(folder, variables=({},), chats=CHATS, trusted=False):
    """Returns the model."""
    options = {"backend_options": '{"trust_remote_code": true}'} if trusted else {}
    model = read_model(folder, **options)
    ours = TextCodec(model.tokenizer, trust_remote_code=trusted)
    theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
    rng = random.Random(0)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        expected = theirs.decode(ids, skip_special_tokens=True)
        assert ours.decode(ids) == expected
        stream = ours.streaming_decoder()
        assert "".join(map(stream, ids)) + stream.held_back() == expected
        rng.shuffle(ids)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    has_template = model.tokenizer.chat_template or getattr(theirs, "chat_template", None)
    for chat in chats if has_template or chats is not CHATS else ():
        for given in variables:
            options = {"add_generation_prompt": "continue_final_message" not in given, **given}
            text = theirs.apply_chat_template(chat, tokenize=False, **options)
            assert ours.render_chat(chat, given) == text
            ids = theirs.apply_chat_template(chat, return_dict=False, **options)
            assert ours.encode_chat(chat, given) == ids
    if theirs.eos_token_id is not None:
        assert theirs.eos_token_id in model.eos_token_ids
    return model
