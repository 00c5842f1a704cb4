"""From a sequence's options, which have passed their checks, to its constraints."""

from collections.abc import Sequence

from stepring._shared.thinking import last_mark
from stepring.v1.executor_pb2 import Sampling
from stepring.v1.worker_pb2 import Spec
from workers.constraints.base import Constraint, Constraints
from workers.constraints.grammar import GrammarConstraint
from workers.constraints.thinking import AfterThinking, ThinkingBudget
from workers.constraints.token_rules import AllowedTokens, BadWords, LogitBias, MinTokens
from workers.grammars.cache import Grammars


def stop_ids_of(asked: Sampling, spec: Spec) -> frozenset[int]:
    ends = spec.eos_token_ids if asked.HasField("grammar") else ()
    return frozenset([*asked.stop_token_ids, *ends])


def constraints_of(
    asked: Sampling, spec: Spec, token_ids: Sequence[int], prompt_length: int, grammars: Grammars
) -> Constraints | None:
    """Whether there are any is the same on every rank."""
    members: list[Constraint] = []
    size, has_grammar = spec.vocab_size, asked.HasField("grammar")
    budget = mark = None
    if spec.HasField("thinking") and (has_grammar or asked.HasField("thinking_budget")):
        start, stop = spec.thinking.start_token_id, spec.thinking.stop_token_id
        mark = last_mark(token_ids[:prompt_length], start, stop, spec.eos_token_ids)
    if asked.HasField("thinking_budget"):
        members.append(budget := ThinkingBudget(asked.thinking_budget, spec.thinking, mark))
    if has_grammar and (fresh := grammars.prepare(asked.grammar.compiled)):
        stop_ids = stop_ids_of(asked, spec)
        grammar: Constraint = GrammarConstraint(fresh, stop_ids, spec)
        if spec.HasField("thinking") and not asked.grammar.includes_thinking:
            grammar = AfterThinking(grammar, spec.thinking, mark, budget, stop_ids, size)
        members.append(grammar)
    if asked.allowed_token_ids:
        members.append(AllowedTokens(asked.allowed_token_ids, size))
    if asked.bad_words:
        members.append(BadWords((word.token_ids for word in asked.bad_words), size))
    if asked.min_tokens and (stop_ids := stop_ids_of(asked, spec)):
        members.append(MinTokens(asked.min_tokens, stop_ids, size))
    if asked.logit_bias:
        members.append(LogitBias(asked.logit_bias))
    return Constraints(members, prompt_length) if members or has_grammar else None
