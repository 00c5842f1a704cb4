"""A draft model that does not fit is refused before any weights are read."""

import json

import pytest

from stepring.v1.worker_pb2 import Findings, Spec
from tests.checkpoints import tiny_checkpoint
from tests.resolved import model_fields
from workers.resolver import draft


def problems(model, folder, method="draft"):
    spec = Spec(**model_fields(model), max_model_len=400, draft_model_dir=str(folder))
    spec.speculation.method = method
    draft.check(findings := Findings(spec=spec))
    assert all(each.startswith(f"--draft-model {folder}") for each in findings.problems)
    return [each.split(": ", 1)[1] for each in findings.problems]


@pytest.mark.parametrize(
    ("method", "config", "problem"),
    [
        ("draft", {"hidden_size": 64}, None),
        ("draft", {"max_position_embeddings": 300}, "it takes only 300 tokens"),
        ("draft", {"architectures": ["LlamaForCausalLMEagle3"]}, "it is an EAGLE head"),
        ("eagle", {"max_position_embeddings": 300}, None),
        ("eagle", {"hidden_size": 64, "target_hidden_size": 128}, None),
        ("eagle", {"hidden_size": 64}, "its hidden_size is 64, not 128"),
        ("eagle", {"vocab_size": 300}, "its vocab_size is 300, not 512"),
    ],
)
def test_configs_are_compared(tiny_llama, tmp_path, method, config, problem):
    found = problems(tiny_llama, tiny_checkpoint(tmp_path, "llama", **config), method)
    assert [each.partition(". ")[0] for each in found] == ([problem] if problem else [])


def test_another_tokenizer_is_refused(tiny_llama, tmp_path):
    path = tiny_checkpoint(tmp_path, "llama") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["vocab"] |= {"A": 33, "B": 32}
    path.write_text(json.dumps(tokenizer))
    assert problems(tiny_llama, tmp_path) == [
        "it has another tokenizer: its token 32 is 'B', not 'A'"
    ]


@pytest.mark.parametrize("method", ["draft", "eagle"])
def test_a_folder_without_a_model_is_refused(tiny_llama, tmp_path, method):
    assert problems(tiny_llama, tmp_path / "absent", method) == ["there is no such folder"]
    assert ["config.json" in each for each in problems(tiny_llama, tmp_path, method)] == [True]
