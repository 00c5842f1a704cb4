"""Drafts in vLLM's model runner, the same on cpu, cuda and npu.

The runner verifies any draft that a step names, so n-grams need none of its own speculation, and
plain decodes keep their graphs. For the other methods it runs its proposer after every pass.
"""

import json
import math
from typing import Any

import numpy as np
import torch

from stepring.v1.worker_pb2 import Spec
from workers.sampling.pending import Pending
from workers.sequence import Sequence
from workers.speculation.drafter import ModelDrafter


def engine_args(spec: Spec, args: dict[str, Any]) -> dict[str, Any]:
    """What a proposer adds to the other `args`."""
    method, drafts = spec.speculation.method, spec.speculation.draft_tokens
    if not spec.speculation.lookahead_tokens:
        return {}
    config = {"method": _vllm_method(spec), "num_speculative_tokens": drafts}
    if spec.draft_model_dir:
        config["model"] = spec.draft_model_dir
    # A draft model takes each row's new token in the same pass as the row.
    tokens = args["max_num_batched_tokens"] + args["max_num_seqs"] * (method == "draft")
    return {"speculative_config": config, "max_num_batched_tokens": tokens}


def _vllm_method(spec: Spec) -> str:
    if spec.speculation.method != "eagle":
        return {"draft": "draft_model", "mtp": "mtp"}[spec.speculation.method]
    head = json.loads(spec.draft_model_config)
    is_third = "draft_vocab_size" in head or "eagle3" in str(head.get("architectures")).lower()
    return "eagle3" if is_third else "eagle"


def restate(model_runner: Any, requests: dict[str, Sequence]) -> None:
    """Gives the runner these sequences' tokens, where it would take its own or guess at them.

    Its async scheduling counts on drafts that it made itself, and on all of them being accepted.
    """
    batch = model_runner.input_batch
    batch.prev_sampled_token_ids = batch.prev_req_id_to_index = None
    for req_id, sequence in requests.items():
        if (state := model_runner.requests.get(req_id)) is None:
            continue
        known, prompt = len(sequence.token_ids), state.num_prompt_tokens
        start = max(prompt, min(state.num_tokens, known) - 1)
        state.output_token_ids[start - prompt :] = tokens = sequence.token_ids[start:]
        state.prev_num_draft_len = 0
        if (index := batch.req_id_to_index.get(req_id)) is not None:
            batch.token_ids_cpu[index, start:known] = tokens
            batch.num_tokens_no_spec[index] = known


class ProposerDrafter(ModelDrafter):
    """Keeps what vLLM's proposer drafted after each sequence's last pass."""

    def __init__(self, model_runner: Any, spec: Spec, device: torch.device) -> None:
        super().__init__()
        self.prefers_whole = spec.device != "cpu"  # whose full graphs take only whole drafts
        self._runner, self._device = model_runner, device
        self._length, self._vocab_size = spec.speculation.draft_tokens, spec.vocab_size
        self._latest: dict[int, tuple[Pending, int]] = {}  # with the place of its first token
        tables = model_runner.input_batch.block_table
        self._commit, tables.commit_block_table = tables.commit_block_table, self._pad_and_commit
        if spec.dp > 1 and model_runner.effective_drafter_max_model_len >= spec.max_model_len:
            # A group that skipped the proposer near that limit would leave the others waiting.
            model_runner.effective_drafter_max_model_len = math.inf

    def collect(self, sequences: list[Sequence], req_ids: list[str]) -> None:
        """After the sampler. It does not wait."""
        drafts = Pending(self._device, self._runner._draft_token_ids.flatten().clone())
        places = self._runner.input_batch.req_id_to_index
        for sequence, req_id in zip(sequences, req_ids, strict=True):
            self._latest[sequence.id] = drafts, places[req_id] * self._length

    def chances(self, sequence: Sequence, known: int, most: int) -> list[float]:
        return super().chances(sequence, known, most) if sequence.id in self._latest else []

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        passes = {self._latest[sequence.id][0] for sequence in counts}
        # A head's vocabulary may be padded.
        read = {each: np.clip(each.token_ids(), 0, self._vocab_size - 1) for each in passes}
        drafts = {}
        for sequence, count in counts.items():
            pending, start = self._latest[sequence.id]
            drafts[sequence] = read[pending][start : start + count].tolist()
        return drafts

    def release(self, sequence_ids: list[int]) -> None:
        super().release(sequence_ids)
        for id_ in sequence_ids:
            self._latest.pop(id_, None)

    def _pad_and_commit(self, rows: int) -> None:
        """Past a table's end lie an earlier request's blocks, and the proposer may write there."""
        for table in self._runner.input_batch.block_table.block_tables:
            ids, ends = table.block_table.np, table.num_blocks_per_row[:rows, None]
            columns = ends + np.arange(self._length // table.block_size + 1)
            row, beyond = np.nonzero(columns < ids.shape[1])
            ids[row, columns[row, beyond]] = 0
        self._commit(rows)
