"""Reads the JSON Lines file that `generate --input` takes."""

import sys

from pydantic import BaseModel, ConfigDict, ValidationError

from executor.errors import Fault

Prompt = str | list[int]


class _Line(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    prompt: str | None = None
    prompt_token_ids: list[int] | None = None


def read_prompts(file: str) -> dict[int, Prompt]:
    """By line number. `file` is a path, or "-" for standard input."""
    prompts: dict[int, Prompt] = {}
    ignored: dict[str, object] = {}
    piped = file == "-"
    try:
        # Descriptor 0 stays open: libuv aborts if it is given that number for one of its own.
        with open(0 if piped else file, encoding="utf-8-sig", closefd=not piped) as lines:
            for number, text in enumerate(lines, 1):
                if text.strip():
                    prompts[number], extra = _parse(text, f"{file}, line {number}")
                    ignored |= extra
    except OSError as error:
        raise Fault(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise Fault(f"{file} is not UTF-8 ({error.reason}); save it as UTF-8") from None
    if not prompts:
        raise Fault(f"{file} has no prompts")
    if ignored:
        print(f"stepring generate: keys not used in {file}: {list(ignored)}", file=sys.stderr)
    return prompts


def _parse(text: str, where: str) -> tuple[Prompt, dict[str, object]]:
    try:
        line = _Line.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        why = ": ".join([*map(str, first["loc"][:1]), first["msg"].partition(" at line ")[0]])
        raise Fault(f'{where}: {why}; each line is an object like {{"prompt": "Hi"}}') from None
    given = [each for each in (line.prompt, line.prompt_token_ids) if each is not None]
    if len(given) != 1:
        raise Fault(f'{where}: give one of "prompt" and "prompt_token_ids"')
    return given[0], line.model_extra or {}
