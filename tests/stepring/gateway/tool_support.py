"""Tokenizers and chat templates with the habits that each family's has."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stepring import TextCodec
from stepring.v1 import executor_pb2 as pb

CALLS, CALL, SEP, CALL_END, CALLS_END = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace("_", "\u2581")
    for name in ("calls_begin", "call_begin", "sep", "call_end", "calls_end")
)
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "maxLength": 6},
                "days": {"$ref": "#/$defs/days"},
            },
            "required": ["city"],
            "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
        },
    },
}
# Its name is the start of the other's.
WE = {"type": "function", "function": {"name": "we"}}
TOOLS = [WEATHER, WE]


def template(call, between="", before="", after="", check="", shows_tools=True):
    """`call` is the Jinja for one call `c`, whose function is `f`."""
    tools = "{% if tools %}<tools>{{ tools | tojson }}{% endif %}" if shows_tools else ""
    return (
        tools + "{% for m in messages %}<{{ m.role }}><|end_header_id|>{% if 'tool_calls' in m %}"
        f"{check}{{{{ m.content or '' }}}}{before}"
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{call}{{{{ '' if loop.last else {between!r} }}}}{{% endfor %}}{after}"
        "{% else %}{{ m.content }}{% endif %}{{ '\\n' }}{% endfor %}<assistant>"
    )


NINE = "{{ raise_exception('nine') if c.id | length != 9 }}"
PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"
DEEPSEEK = {"before": CALLS, "after": CALLS_END, "shows_tools": False}
# Each with the tokens that its tokenizer adds, and whether those are special.
FAMILIES = {
    "hermes": (
        template("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n"),
        ["<tool_call>", "</tool_call>"],
        False,
    ),
    "llama3": (
        template(
            '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
            check="{{ raise_exception('one at a time') if m.tool_calls[1:] }}",
        ),
        ["<|python_tag|>"],
        True,
    ),
    "mistral list": (
        template(NINE + "{{ f | tojson }}", ", ", "[TOOL_CALLS][", "]"),
        ["[TOOL_CALLS]"],
        True,
    ),
    "mistral": (
        template(NINE + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
        True,
    ),
    "deepseek v3": (
        template(
            f"{{% if m.content is none %}}{CALL}function{SEP}{{{{ f.name }}}}\n```json\n"
            f"{{{{ f.arguments }}}}\n```{CALL_END}{{% endif %}}",
            "\n",
            **DEEPSEEK,
        ),
        [CALLS, CALL, SEP, CALL_END, CALLS_END],
        False,
    ),
    "deepseek v3.1": (
        template(f"{CALL}{{{{ f.name + '{SEP}' + f.arguments }}}}{CALL_END}", **DEEPSEEK),
        [CALLS, CALL, SEP, CALL_END, CALLS_END],
        False,
    ),
    "no tools": (PLAIN, [], False),
}
END, THINK, THOUGHT = 256, 257, 258


def tokenizer_of(family):
    _, markers, are_special = FAMILIES[family]
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    (tokenizer.add_special_tokens if are_special else tokenizer.add_tokens)(markers)
    return tokenizer


def codec_of(family, chat_template=None):
    source = chat_template or FAMILIES[family][0]
    return TextCodec(
        pb.Tokenizer(tokenizer_json=tokenizer_of(family).to_str(), chat_template=source)
    )
