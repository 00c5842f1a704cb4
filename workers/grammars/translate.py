"""Turns each kind of Grammar into Lark."""

import json
import re

from llguidance.gbnf_to_lark import gbnf_to_lark

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Spec
from workers.grammars import lark
from workers.grammars.lenient import loosened
from workers.grammars.structural_tags import TagTranslator

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)


def to_lark(grammar: pb.Grammar, spec: Spec) -> str:
    """What it raises says what is wrong with the grammar."""
    match grammar.WhichOneof("kind"):
        case "json_schema":
            return _json(json.loads(grammar.json_schema), grammar, spec)
        case "json_object" if grammar.json_object:
            return _json({"type": "object"}, grammar, spec)
        case "regex":
            return f"start: {lark.regex(grammar.regex)}"
        case "choice" if grammar.choice.texts:
            # As one terminal, so that their number is no limit for the parser.
            return f"start: CHOICE\nCHOICE: {' | '.join(map(lark.text, grammar.choice.texts))}"
        case "context_free":
            text = grammar.context_free
            return gbnf_to_lark(text) if _GBNF_RULE.search(text) else loosened(text)
        case "structural_tag":
            translator = TagTranslator(spec, grammar.compact_json)
            return translator.translate(json.loads(grammar.structural_tag))
    raise ValueError("is empty")


def _json(schema: object, grammar: pb.Grammar, spec: Spec) -> str:
    # Reasoning models leave a blank line between their thinking and their answer.
    gap = r"/\n{1,2}/? " if spec.HasField("thinking") and not grammar.includes_thinking else ""
    return f"start: {gap}{lark.json_schema(schema, grammar.compact_json)}"
