"""Puts a step's result together from its passes."""

from itertools import product

from stepring.v1 import executor_pb2 as pb
from workers.sampling.prompt_logprobs import PromptScores
from workers.sequence import Sampled, Sequence


class StepResultBuilder:
    def __init__(self) -> None:
        self.response = pb.RunResponse()
        self.ids: list[int] = []  # of the step's rows
        self.skipped: set[int] = set()
        self.failed: set[int] = set()  # refused after they ran, so none of their tokens is shown
        self.passes: list[tuple[list[Sequence], Sampled]] = []  # who sampled, and what
        self.drafted: dict[int, int] = {}  # tokens, by sequence id
        self.scores: PromptScores | None = None

    def complete(self) -> None:
        """Passes give their tokens one after another, and a result has them row by row."""
        ids, passes, result = self.ids, self.passes, self.response.result
        if len(passes) == 1 and len(passes[0][0]) == len(ids):
            counts, tokens = [1] * len(ids), passes[0][1].token_ids
        else:
            by_id: dict[int, list[int]] = {id_: [] for id_ in ids}
            for sequences, sampled in passes:
                for sequence, token in zip(sequences, sampled.token_ids, strict=True):
                    if sequence.id not in self.failed:
                        by_id[sequence.id].append(token)
            counts = [len(by_id[id_]) for id_ in ids]
            tokens = [token for id_ in ids for token in by_id[id_]]
        result.token_counts.extend(counts)
        result.token_ids.extend(tokens)
        if self.drafted:
            result.draft_counts.extend(self.drafted.get(id_, 0) for id_ in ids)
        if self.skipped:
            result.skipped_ids.extend(id_ for id_ in ids if id_ in self.skipped)
        if self.scores:
            parts, void = self.scores.messages(), self.skipped | self.failed
            result.prompt_logprobs.extend(part for part in parts if part.sequence_id not in void)
        if logprobs := [sampled.logprobs for _, sampled in passes if sampled.logprobs]:
            for id_, entries in product(ids, logprobs):
                if id_ in entries and id_ not in self.failed:
                    entries[id_].sequence_id = id_
                    result.logprobs.append(entries[id_])
