import pytest
import torch

from stepring.v1.executor_pb2 import Limits
from stepring.v1.worker_pb2 import Spec
from tests.workers.sampling.support import sequence
from workers.sampling import reference
from workers.sampling.prompt_logprobs import score_prompts
from workers.sequence import Row

VOCAB = 50


def test_a_long_prompt_takes_only_a_slice_of_logits_at_a_time_and_alike_on_every_rank(monkeypatch):
    monkeypatch.setattr(reference, "_SLICE_LOGITS", 7 * VOCAB)
    spec = Spec(vocab_size=VOCAB, limits=Limits(max_step_sequences=16))
    prompt, logits = [n % VOCAB for n in range(300)], torch.randn(303, VOCAB)
    rows = [Row(sequence([1, 2, 3]), 3), Row(sequence(prompt, 9, prompt_logprobs=1), 300)]

    def score(reports):
        asked = []
        return asked, score_prompts(rows, lambda at: asked.append(at) or logits[at], spec, reports)

    asked, scores = score(reports=True)
    assert max(map(len, asked)) == 7
    assert score(reports=False) == (asked, None)
    [part] = scores.messages()
    expected = logits[3:-1].log_softmax(1)[range(299), prompt[1:]].tolist()
    assert [entry.logprob for entry in part.entries] == pytest.approx(expected)
