"""The defaults of speculation, and what can be known of it without a draft model's files."""

import json

from stepring.v1.worker_pb2 import Findings, Spec
from workers import kernels
from workers.speculation.costs import has_experts
from workers.speculation.ngram import MAX_VOCAB_SIZE

_DRAFT_TOKENS = {"ngram": 15, "mtp": 1, "eagle": 3, "draft": 4}
_MEASURED_ISAS = {"float32": ("AVX512", "AVX512_BF16", "AMX"), "bfloat16": ("AMX",)}
# What the families call the number of their layers for multi-token prediction.
_MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def choose(findings: Findings) -> None:
    """Once the backend is known."""
    spec, chosen = findings.spec, findings.spec.speculation
    chosen.method = method = chosen.method or ("ngram" if _ngrams_never_lose(spec) else "off")
    chosen.draft_tokens = 0 if method == "off" else chosen.draft_tokens or _DRAFT_TOKENS[method]
    if spec.backend == "vllm" and method not in ("off", "ngram"):
        chosen.lookahead_tokens = chosen.draft_tokens
    if method == "ngram" and spec.vocab_size > MAX_VOCAB_SIZE:
        findings.problems.append(
            f"--speculate ngram takes a vocabulary of at most {MAX_VOCAB_SIZE} tokens, and the "
            f"model has {spec.vocab_size}"
        )
    if method in ("mtp", "eagle") and spec.backend == "torch":
        findings.problems.append(
            f"the torch backend cannot run --speculate {method}. Use --backend vllm, or "
            "--speculate ngram or draft"
        )
    if method == "mtp" and not any(map(json.loads(spec.model_config).get, _MTP_KEYS)):
        findings.problems.append(
            f"--speculate mtp: {spec.model_dir} has no layers for multi-token prediction, since "
            f"its config.json sets none of {', '.join(_MTP_KEYS)}. Use another method"
        )


def _ngrams_never_lose(spec: Spec) -> bool:
    """Only where that has been measured: a dense model on one rank, on the wider cpu kernels."""
    if (spec.backend, spec.device) != ("torch", "cpu") or spec.overlap or spec.HasField("split"):
        return False
    is_plain = spec.tp * spec.cp == 1 and not has_experts(spec)
    measured = _MEASURED_ISAS.get(spec.dtype or "float32", ())
    return is_plain and kernels.launch.isa in measured and spec.vocab_size <= MAX_VOCAB_SIZE
