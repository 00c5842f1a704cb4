"""The interface between a worker's runner and the code that runs a model."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from stepring._shared.image_limits import FIELD, past_limits
from stepring.v1.executor_pb2 import ImagePrompt, KvInfo, NewSequence, PrepareImagesResponse
from stepring.v1.worker_pb2 import Findings, Spec
from workers.errors import ConfigError, Refusal
from workers.grammars.cache import Grammars
from workers.lora.slots import LoraSlots
from workers.placement import Placement
from workers.sampling.feedback import Feedback
from workers.sampling.pending import Pending
from workers.sequence import NOT_FINITE, Adapter, Row, Sampled, Sequence
from workers.speculation.drafter import Drafter


class Backend(ABC):
    """Runs one rank of a model. Only `read_blocks`, `write_blocks` and `clear_tail` are called
    off the main thread, for blocks that no running pass writes.

    The runner has checked all that it passes in, and keeps the sequences. The ranks of a DP group
    make the same calls in the same order, and must sample the same tokens. A pass is only queued
    on the device: the host waits for it in `Pending.result`, by when the next may be queued too.
    """

    device: torch.device  # from `load` on
    spare_block: int  # from `allocate` on: an id that no scheduler knows of
    states = 0  # set before `allocate`: as in KvInfo, and no more than `load` has offered
    # After `allocate`: the cache's blocks hold what they held before it, in this worker or in the
    # rank's last one.
    kv_found = False
    # Whether `leave` and `rejoin` work. If not, recovering the mesh takes a new process.
    can_rejoin = False
    # From `load` on, if it takes LoRA adapters.
    lora: LoraSlots[Any] | None = None
    drafter: Drafter | None = None  # from `allocate` on, if the spec has a model draft

    def __init__(self, spec: Spec, placement: Placement) -> None:
        """`spec` is the one from `check`."""
        self.spec = spec
        self.placement = placement
        stage, rank_in_stage = divmod(placement.rank, max(1, spec.tp * spec.cp))
        self.is_last_stage = (stage + 1) % max(1, spec.pp) == 0  # only that has logits
        self.leads_group = self.is_last_stage and not rank_in_stage  # and answers for it
        self.grammars = Grammars(spec, samples=self.leads_group)
        self.adapters: dict[str, Adapter] = {}  # by name; only the LoraManager changes it

    @classmethod
    @abstractmethod
    def check(cls, findings: Findings) -> None:
        """Adds a problem for all that `findings.spec` asks and this backend cannot do.

        Also sets the spec's dtype if it is empty. Reads no weights and takes no device memory.
        """

    @classmethod  # noqa: B027
    def dry_run(cls, findings: Findings, *, is_load_near: bool) -> None:
        """After a `check` that found nothing: the slower checks, still without weights.

        If the load is near, it leaves out what that would find before it reads a tensor.
        """

    @classmethod  # noqa: B027
    def preload(cls, spec: Spec) -> None:
        """Imports what `load` would, in the process that workers are forked from.

        It must touch no device.
        """

    @abstractmethod
    def load(self) -> KvInfo:
        """Loads the weights. Returns the block size, and the most device blocks that fit.

        `spec.kv_blocks` or `spec.kv_bytes` fixes the count: if it does not fit, an OutOfMemoryError
        says how many do.
        The layout needs only `block_bytes` as yet.
        """

    @abstractmethod
    def allocate(self, device_blocks: int) -> KvInfo:
        """Makes the KV cache, with all ids below `device_blocks` usable, and warms up.

        After `rejoin` it is called again, together with the first call of any new peer.
        """

    def leave(self) -> None:
        """Closes the collectives, which frees the peers that wait for this rank in one."""
        raise NotImplementedError

    def rejoin(self) -> None:
        """Joins the mesh at `spec.rendezvous`, where peers are in `load` or here. Keeps weights."""
        raise NotImplementedError

    def check_weights(self, model_dir: Path) -> None:
        """On any thread. Raises a ConfigError if the files' headers show that they do not fit."""
        raise ConfigError(f"{type(self).__name__} cannot replace its weights")

    def update_weights(self, model_dir: Path, version: int) -> None:
        """Puts these in place, and sets the old ones aside. After an error, those are back.

        No pass is running. It enters no collective.
        """
        raise NotImplementedError

    def settle_weights(self, version: int) -> None:
        """Keeps this version, be it the new one or the old, and frees the other."""
        raise NotImplementedError

    def prepare_images(self, prompt: ImagePrompt) -> Future[PrepareImagesResponse]:
        """On any thread, and only if the spec's limits allow images. It does not wait."""
        raise NotImplementedError

    def place_images(self, new: NewSequence) -> tuple[Any, ...]:
        """Gives `Sequence.images`, or raises a Refusal, on all ranks alike."""
        raise Refusal(FIELD, past_limits([b""], 0, self.spec.no_images))

    def sync_dp(self, tokens: int) -> bool:
        """Tells the other DP groups how many tokens this one will compute. Only if `spec.dp` > 1.

        It does not wait for the device. Returns whether any has tokens. If so, `forward` follows,
        or `forward_dummy` after a 0.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot span DP groups")

    @abstractmethod
    def forward(self, rows: list[Row], feedback: Feedback | None = None) -> None:
        """Queues the model over at least one row. Writes their KV, and changes no Sequence.

        The rows in `feedback` take their token from it, and write no KV if it has stopped them.
        """

    def logits_after(self, offsets: list[int]) -> torch.Tensor:
        """Between `forward` and `sample`. Those tokens of the pass, when its rows lie end to end.

        It queues the head over no more than `max_step_sequences` of them, collectives included.
        """
        raise NotImplementedError(f"{type(self).__name__} gives no logprobs of a prompt")

    @abstractmethod
    def sample(self, sequences: list[Sequence]) -> Pending:
        """Follows each `forward`, with all its rows' sequences. All their tokens are known.

        It draws a token for each row, and a further one after each token of the row's draft.
        """

    def run(self, rows: list[Row]) -> Sampled:
        """A whole pass, and the wait for it. Gives the tokens of the rows that sample."""
        self.forward(rows)
        sequences = [row.sequence for row in rows]
        unfinished = {row.sequence for row in rows if not row.samples}
        return self.sample(sequences).result().without(sequences, unfinished)

    def is_finite(self, row: Row) -> bool:
        """Runs a whole prompt that lies in `spare_block`, and waits for it."""
        sampled = self.run([row])
        self.release([row.sequence.id])
        return NOT_FINITE not in sampled.token_ids

    @abstractmethod
    def forward_dummy(self) -> None:
        """Queues a real pass, collectives included, that changes no block and no sequence."""

    @abstractmethod
    def release(self, sequence_ids: list[int]) -> None:
        """Forgets sequences, of which some may never have had a row. Their ids may come again."""

    @abstractmethod
    def read_blocks(self, block_ids: list[int]) -> torch.Tensor:
        """Queues a copy of the blocks on the device, as uint8 of shape (blocks, block_bytes).

        Within a block come the layers in order, each laid out as `KvLayout.axes` says.
        """

    @abstractmethod
    def write_blocks(self, block_ids: list[int], data: torch.Tensor) -> None:
        """The inverse of `read_blocks`. `data` may be on the host."""

    def clear_tail(self, block: torch.Tensor, tokens: int) -> bool:
        """For a layout without axes: zeroes all but the first tokens of a block on the host.

        Returns whether it could.
        """
        return False
