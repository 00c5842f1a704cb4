from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    topic: str
    verdict: Literal["ok", "warning", "problem"]
    text: str  # unless it is ok: the cause, and its remedy
    # It is made of the machine's facts alone, and quotes no setting, file or other program.
    is_shareable: bool = False
