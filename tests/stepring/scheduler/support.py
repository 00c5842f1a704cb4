"""The real runner, on a backend whose tokens depend on all of its KV, and requests for it."""

import zlib

import torch
from hypothesis import strategies as st

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Spec
from tests.doubles import NullBackend
from workers.engine.runner import Runner
from workers.engine.swap import BlockMover
from workers.placement import Placement
from workers.sampling.pending import Pending
from workers.sequence import NOT_FINITE
from workers.speculation.drafter import Drafter

BLOCK_SIZE, VOCAB = 4, 11
LIMITS = pb.Limits(
    max_step_sequences=4, max_step_tokens=64, max_iterations=8, max_live_sequences=64
)
requests = st.fixed_dictionaries(
    {
        # Few distinct tokens, so that prefixes are shared.
        "prompt": st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=14),
        "max_tokens": st.integers(1, 11),
        "stop": st.integers(0, VOCAB - 1),
        "arrives": st.integers(0, 8),
        "aborts": st.none() | st.none() | st.integers(8, 20),
    }
)


def next_token(context):
    return zlib.crc32(bytes(context)) % VOCAB


class ChecksumBackend(NullBackend):
    """Its KV is the tokens themselves, so any block that is lost or overwritten shows."""

    poison = -1  # a token whose KV is NaN

    def forward(self, rows, feedback=None):
        places = [
            (row.sequence, position)
            for row in rows
            for position in range(row.sequence.computed, row.sequence.computed + row.count)
        ]
        token_ids = torch.tensor([token for row in rows for token in row.token_ids])
        slots = torch.tensor([self._slot(*place) for place in places])
        if feedback:
            feedback.put_tokens(token_ids)
            feedback.mask_stopped_slots(slots, feedback.offsets, -1)
        self.blocks.view(-1)[slots[slots >= 0]] = token_ids[slots >= 0].byte()
        self._ends = [
            (row.sequence, row.sequence.computed + row.count - back)
            for row in rows
            for back in range(len(row.draft), -1, -1)
        ]

    def sample(self, sequences):
        memory = self.blocks.view(-1).numpy()
        contexts = [
            memory[[self._slot(sequence, position) for position in range(end)]]
            for sequence, end in self._ends
        ]
        tokens = [NOT_FINITE if self.poison in each else next_token(each) for each in contexts]
        return Pending(self.device, torch.tensor(tokens, dtype=torch.int64))

    def _slot(self, sequence, position):
        block, within = divmod(position, BLOCK_SIZE)
        return sequence.block_ids[block] * self.blocks.shape[1] + within


class FallibleDrafter(Drafter):
    """Right but for about every fourth token."""

    def chances(self, sequence, known, most):
        return [0.99] * most

    def draft(self, counts):
        drafts = {sequence: [] for sequence in counts}
        for sequence, draft in drafts.items():
            for _ in range(counts[sequence]):
                context = sequence.token_ids + draft
                draft.append((next_token(context) + (sum(context) % 4 == 0)) % VOCAB)
        return drafts

    def release(self, sequence_ids):
        pass


def make_info(device_blocks, host_blocks=0, drafts=0):
    kv = pb.KvInfo(
        block_size=BLOCK_SIZE,
        device_blocks=device_blocks,
        host_blocks=host_blocks,
        layout={"block_bytes": 1024},
    )
    model = {"vocab_size": VOCAB, "max_model_len": 64}
    return pb.Info(model=model, kv=kv, limits=LIMITS, speculation={"draft_tokens": drafts})


def make_runner(info, overlap=False):
    spec = Spec(vocab_size=VOCAB, max_model_len=64, limits=LIMITS, device="cpu", overlap=overlap)
    spec.speculation.draft_tokens = info.speculation.draft_tokens
    backend = ChecksumBackend(spec, Placement(0, 1, 0, 1, 0))
    backend.drafter = FallibleDrafter()
    backend.blocks = torch.full((info.kv.device_blocks, 1024), 255, dtype=torch.uint8)
    return Runner(backend, BlockMover(backend, info.kv), info.kv)


def expected_output(prompt, max_tokens, stop):
    output = []
    while len(output) < max_tokens and stop not in output:
        output.append(next_token(prompt + output))
    return output
