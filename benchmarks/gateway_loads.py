"""Requests that ask much of the gateway, in each way that one can. `scale` is 1 or 10."""

import json
from collections.abc import Callable
from dataclasses import dataclass

SHORT, LONG = "short", "long"  # models
CONTEXTS = {SHORT: 4096, LONG: 131_072}
MB = 10**6


@dataclass(frozen=True)
class Load:
    path: str
    body: bytes
    statuses: tuple[int, ...]  # that it may get
    copies: int = 1  # sent at once
    chunk_bytes: int = 0  # for chunked encoding
    unread_tokens: int = 0  # that another stream gets before this answer is read


def chat(*statuses: int, load: dict[str, int] | None = None, **fields: object) -> Load:
    body = {"model": SHORT, "messages": _messages(1), "max_tokens": 1} | fields
    return Load("/v1/chat/completions", _json(body), statuses, **load or {})


def completion(*statuses: int, load: dict[str, int] | None = None, **fields: object) -> Load:
    body = {"model": SHORT, "prompt": "a", "max_tokens": 1} | fields
    return Load("/v1/completions", _json(body), statuses, **load or {})


def raw(body: bytes) -> Load:
    return Load("/v1/completions", body, (400,))


def _json(body: object) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def _messages(count: int, content: object = "a") -> list[object]:
    return [{"role": "user", "content": content}] * count


def _words(size: int) -> str:
    return "lorem ipsum " * (size // 12)


def _scored(scale: int) -> dict[str, object]:
    return {"n": 128, "max_tokens": 400 * scale, "logprobs": True, "top_logprobs": 20}


def _tools(count: int, arguments: int) -> list[object]:
    schema = {"properties": {f"a{number}": {"type": "string"} for number in range(arguments)}}
    functions = ({"name": f"f{number}", "parameters": schema} for number in range(count))
    return [{"type": "function", "function": function} for function in functions]


def _calls(count: int, arguments: str) -> list[object]:
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call] * count}]


LOADS: dict[str, Callable[[int], Load]] = {
    "n 128, top_logprobs 20": lambda s: chat(200, **_scored(s)),
    "the same, streamed": lambda s: chat(200, stream=True, **_scored(s)),
    "the same, read late": lambda s: chat(
        200, stream=True, **_scored(s), load={"unread_tokens": 400 * s}
    ),
    "completions, n 128, logprobs 20": lambda s: completion(
        200, n=128, max_tokens=400 * s, logprobs=20
    ),
    "16 long stop strings": lambda s: completion(
        200, n=128, max_tokens=100 * s, stop=[f" w{300 + i}" * 51 for i in range(16)]
    ),
    "a 4 MB prompt": lambda s: completion(400, prompt=_words(4 * MB * s)),
    "a 4 MB message, long context": lambda s: chat(
        400, model=LONG, messages=_messages(1, _words(4 * MB * s))
    ),
    "a long prompt that fits, n 128": lambda s: completion(
        200, model=LONG, prompt=_words(12_000 * s), n=128, max_tokens=20
    ),
    "110,000 messages": lambda s: chat(400, messages=_messages(110_000 * s)),
    "a template that is quadratic": lambda s: chat(
        200, 400, model=LONG, messages=_messages(1000 * s), chat_template_kwargs={"slow": True}
    ),
    "a template's error that quotes 4 MB": lambda s: chat(
        400, chat_template_kwargs={"error": _words(4 * MB * s)}
    ),
    "5,000 parts": lambda s: chat(
        200, model=LONG, messages=_messages(1, [{"type": "text", "text": "a"}] * 5000 * s)
    ),
    "800,000 prompts": lambda s: completion(400, prompt=["a"] * 800_000 * s),
    "100 prompts of 2,000 token ids": lambda s: completion(200, prompt=[[300] * 2000] * 100 * s),
    "2,000,000 token ids": lambda s: completion(400, prompt=[1] * 2_000_000 * s),
    "13,000 unknown fields": lambda s: completion(400, **{f"k{i}": 1 for i in range(13_000 * s)}),
    "25,000 lists": lambda s: chat(200, chat_template_kwargs={"unused": [[]] * 25_000 * s}),
    "deep JSON": lambda s: raw(b"[" * 25_000 * s),
    "huge numbers": lambda s: raw(b"[" + b",".join([b"9" * 4000] * 200 * s) + b"]"),
    "200,000 floats": lambda s: completion(400, prompt=[1.5] * 200_000 * s),
    "4 MB of escapes": lambda s: completion(200, 400, user="\n" * 2 * MB * s),
    "4 MB of escaped Chinese": lambda s: completion(200, 400, user="世" * 660_000 * s),
    "512 tools of 10 arguments": lambda s: chat(400, tools=_tools(512, 10 * s)),
    "2,000 calls": lambda s: chat(400, messages=_calls(2000 * s, "{}")),
    "4 MB of lists in calls": lambda s: chat(400, messages=_calls(40 * s, str([[]] * 25_000))),
    "a 2 MB grammar, n 128": lambda s: chat(
        400, n=128, structured_outputs={"regex": _words(2 * MB * s)}
    ),
    "a long prompt echoed, n 16": lambda s: completion(
        200, model=LONG, prompt=_words(12_000 * s), n=16, echo=True
    ),
    "120,000 tokens tokenized": lambda s: Load(
        "/tokenize", _json({"model": SHORT, "prompt": _words(120_000 * s)}), (200, 400)
    ),
    "120,000 tokens detokenized": lambda s: Load(
        "/detokenize", _json({"model": SHORT, "tokens": [300] * 120_000 * s}), (200, 400)
    ),
    "a body in chunks of one byte": lambda s: completion(
        200, user="a" * 50_000 * s, load={"chunk_bytes": 1}
    ),
    "100 streams at once": lambda s: chat(
        200, stream=True, max_tokens=50, logprobs=True, top_logprobs=20, load={"copies": 100 * s}
    ),
    "20 bodies of 4 MB at once": lambda s: completion(
        400, prompt=_words(4 * MB), load={"copies": 20 * s}
    ),
}
