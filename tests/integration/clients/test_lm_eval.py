"""lm-eval scores a multiple-choice task through the gateway as it does with transformers."""

from pathlib import Path

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from tests.checkpoints import smollm2
from tests.stepring.gateway.support import NAME

QUESTIONS = Path(__file__).with_name("questions.jsonl")


def evaluate(cache, kind, **arguments):
    """Each choice's log-likelihood, and whether it is the greedy continuation."""
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(QUESTIONS)}, "cache_dir": str(cache)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    results = lm_eval.simple_evaluate(
        kind,
        arguments,
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        batch_size=4,
        device="cpu",
        bootstrap_iters=0,
    )
    return [each for sample in results["samples"]["questions"] for each in sample["filtered_resps"]]


def test_log_likelihoods_are_those_of_transformers(api, tmp_path):
    folder, url = str(smollm2()), f"http://{api.address}/v1/completions"
    served = evaluate(tmp_path, "local-completions", model=NAME, base_url=url, tokenizer=folder)
    expected = evaluate(tmp_path, "hf", pretrained=folder, dtype="float32")
    scores, are_greedy = zip(*served, strict=True)
    assert len(scores) == 13
    assert scores == pytest.approx([score for score, _ in expected], abs=1e-3)
    assert list(are_greedy) == [is_greedy for _, is_greedy in expected]
    assert any(are_greedy)
