"""What a request's tools and its choice among them ask of the answer."""

from stepring import TextCodec
from stepring.gateway.conversation import Conversation
from stepring.gateway.fields import refused
from stepring.gateway.formats import Schema
from stepring.gateway.tools.definitions import NamedTool, SomeTools
from stepring.gateway.tools.grammar import CallGrammar
from stepring.gateway.tools.reader import CallRules


class ToolCalling:
    def __init__(self, chat: Conversation, is_parallel: bool, codec: TextCodec) -> None:
        choice, dialect = chat.tool_choice, chat.dialect(codec)
        offered = {tool.function.name: tool.function for tool in chat.tools}
        names = list(offered)
        self.is_required = choice == "required"
        if isinstance(choice, NamedTool):
            names, self.is_required, is_parallel = [choice.function.name], True, False
        elif isinstance(choice, SomeTools):
            names = list(dict.fromkeys(each.function.name for each in choice.allowed_tools.tools))
            self.is_required = choice.allowed_tools.mode == "required"
        if unknown := [name for name in names if name not in offered]:
            raise refused("tool_choice", f"{unknown[0]} is not among the tools")

        form, functions = dialect.form, [offered[name] for name in names]
        is_parallel &= dialect.takes_parallel_calls
        ids = {each: codec.added_ids[each] for each in form.markers if each in codec.added_ids}
        self.rules = CallRules(form, {f.name: f.signature() for f in functions}, is_parallel)
        self.markers = {id_: marker for marker, id_ in ids.items() if id_ in codec.special_ids}
        self._grammar = CallGrammar(form, ids, functions, is_parallel)
        # A model writes its own form best when it is left alone, and then faster too.
        self._is_free = (
            dialect.is_native
            and len(functions) == len(offered)
            and not any(function.strict for function in functions)
        )

    def grammar(self, answers_schema: Schema | None) -> str | None:
        if self.is_required:
            return self._grammar.only_calls()
        if answers_schema is not None:
            return self._grammar.calls_or_json(answers_schema)
        return None if self._is_free else self._grammar.calls_or_text()
