"""What the plug-in knows of a request, beside what vLLM does."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm.v1.outputs import LogprobsTensors
from vllm.v1.request import Request

from stepring.v1 import executor_pb2 as pb


@dataclass(slots=True)
class BlockTable:
    """A request's blocks, from when vLLM schedules it until it takes them back."""

    block_ids: list[int]  # vLLM's
    hit_tokens: int  # leading tokens that came from the prefix cache
    scheduled: int  # tokens that have been or are being computed, but for drafts in flight
    answered: int  # those of them that the daemon has answered for
    is_confirmed: bool = False  # a row has run, so the hits were really there
    sequence_id: int = 0  # 0 while the daemon has no sequence on it
    turn: int | None = None  # which of a batch's overlapping steps has its rows


@dataclass(slots=True, eq=False)
class RequestState:
    request: Request
    sampling: pb.Sampling  # with the seed, which must outlast a preemption
    adapter: pb.Adapter | None = None
    images: tuple[pb.Image, ...] = ()
    table: BlockTable | None = None
    prompt_logprobs: LogprobsTensors | None = None  # of the chunks so far
    strikes: int = 0  # faults in a row at which it was running
    struck_at: int = 0  # its output tokens at the last of them

    @property
    def has_begun(self) -> bool:
        """It must end on the weights that it has now."""
        return bool(self.request.num_output_tokens)


class Row(NamedTuple):
    req_state: RequestState
    table: BlockTable
    sequence_id: int
    tokens: int
