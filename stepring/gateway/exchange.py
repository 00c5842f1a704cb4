"""What is noted of an HTTP request as it goes, for its line in the log.

Nothing here may hold the request's text, nor an error's message, which can quote it.
"""

import random
import string
from collections import Counter
from dataclasses import dataclass, field
from time import monotonic
from urllib.parse import quote_from_bytes

from starlette.types import Scope

from stepring import StepringError
from stepring.gateway.http import status_of
from stepring.gateway.model_metrics import ChoiceMeter

ID_HEADER = b"x-request-id"
MAX_ID_CHARACTERS = 128
SCOPE_KEY = "stepring.exchange"
HUNG_UP = 499  # nginx's status for it


@dataclass(slots=True)
class Exchange:
    id: str
    arrived: float = field(default_factory=monotonic)
    model: str = ""  # only one that is served
    prompt_tokens: int = 0
    choices: list[ChoiceMeter] = field(default_factory=list)
    sent_status: int = 0
    is_complete: bool = False
    error_status: int = 0
    error: str = ""

    @classmethod
    def begin(cls, scope: Scope) -> "Exchange":
        """An id must be fit for a header, a log and gRPC, and is never a reason to refuse."""
        given = next((value for name, value in scope["headers"] if name == ID_HEADER), b"")
        text = quote_from_bytes(given[:MAX_ID_CHARACTERS], safe=string.punctuation + " ")
        id_ = text[:MAX_ID_CHARACTERS].strip() or random.randbytes(16).hex()
        scope[SCOPE_KEY] = exchange = cls(id_)
        return exchange

    @staticmethod
    def of(scope: Scope) -> "Exchange":
        exchange: Exchange = scope[SCOPE_KEY]
        return exchange

    @property
    def status(self) -> int:
        """How it ended. A stream that fails has sent its 200 long before."""
        return self.error_status or (self.sent_status if self.is_complete else HUNG_UP)

    def fail(self, error: Exception) -> None:
        self.error_status = status_of(error)
        self.error = error.code.name if isinstance(error, StepringError) else type(error).__name__

    def fields(self) -> dict[str, object]:
        fields: dict[str, object] = {"seconds": round(monotonic() - self.arrived, 4)}
        if self.model:
            fields["model"] = self.model
        if choices := self.choices:
            fields["prompt_tokens"] = self.prompt_tokens
            fields["completion_tokens"] = sum(each.tokens for each in choices)
            if first := min((each.first for each in choices if each.first), default=0):
                fields["first_token_seconds"] = round(first - self.arrived, 4)
            if endings := Counter(each.ending for each in choices if each.ending):
                fields["finished"] = dict(endings)
        if self.error:
            fields["error"] = self.error
        return fields
