"""Sends many requests before reading any answer, and sorts the answers by sequence."""

from collections import defaultdict
from dataclasses import dataclass, field

import pytest

from stepring.v1 import executor_pb2 as pb
from tests.daemon import tokens_by_row


@dataclass
class Ran:
    results: list = field(default_factory=list)  # of the steps
    tokens: dict = field(default_factory=lambda: defaultdict(list))
    logprobs: dict = field(default_factory=lambda: defaultdict(list))


def decodes(ids, count, **fields):
    return [pb.Step(sequence_ids=ids, **fields)] * count


def pipeline(stream, *requests):
    for request in requests:
        stream.send(request)
    return collect(stream, requests)


def collect(stream, requests):
    ran = Ran()
    for request in requests:
        response = stream.receive()
        assert not response.HasField("error"), response.error.message
        if isinstance(request, pb.Step):
            ran.results.append(result := response.result)
            assert not result.refused
            for id_, tokens in zip(request.sequence_ids, tokens_by_row(result), strict=True):
                ran.tokens[id_] += tokens
            for entry in result.logprobs:
                ran.logprobs[entry.sequence_id].append(entry)
    return ran


def assert_logprobs(reference, prompt, output, entries):
    rows = reference.logits([*prompt, *output][:-1])[len(prompt) - 1 :].log_softmax(-1)
    for entry, token, row in zip(entries, output, rows, strict=True):
        expected = [row[token].item(), *row.topk(len(entry.top_logprobs)).values.tolist()]
        found = [entry.logprob, *entry.top_logprobs]
        assert found == pytest.approx(expected, abs=2 * reference.tolerance)
