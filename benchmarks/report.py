"""The results as JSON and as a Markdown table."""

import dataclasses
import json
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.figures import Figure

JSON_FILE, TABLE_FILE = "results.json", "results.md"


@dataclass(frozen=True)
class Result:
    """Of one benchmark. Each has its own machine and versions, since they may be run apart."""

    figures: list[Figure]
    error: str | None
    finished: str
    seconds: float
    hardware: dict[str, Any]
    versions: dict[str, str]


def load(folder: Path) -> dict[str, Result]:
    if not (file := folder / JSON_FILE).exists():
        return {}
    return {
        name: Result(**each | {"figures": [Figure(**figure) for figure in each["figures"]]})
        for name, each in json.loads(file.read_text()).items()
    }


def record(folder: Path, name: str, result: Result) -> None:
    """Replaces this benchmark's earlier result, and keeps the others'."""
    results = load(folder) | {name: result}
    data = {name: dataclasses.asdict(each) for name, each in results.items()}
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{JSON_FILE}.new"
    draft.write_text(json.dumps(data, indent=1) + "\n")
    draft.replace(folder / JSON_FILE)
    (folder / TABLE_FILE).write_text(markdown(results))


def shared_hardware(results: dict[str, Result]) -> dict[str, Any]:
    """Runs may be pooled, or drawn under one caption, only if they are from one kind of machine."""
    (first, result), *others = results.items()
    for name, other in others:
        if other.hardware != result.hardware:
            raise ValueError(f"`{first}` and `{name}` ran on different hardware; run one again")
    return result.hardware


def rows(results: dict[str, Result]) -> list[dict[str, str]]:
    found = []
    for name, result in results.items():
        found += [{"name": name} | _cells(figure) for figure in result.figures]
        if result.error:
            blank = dict.fromkeys(("median", "spread", "target"), "")
            cause = {"verdict": "FAILED", "from": result.error.splitlines()[0]}
            found.append({"name": name, "measure": "the benchmark itself"} | blank | cause)
    return found


def markdown(results: dict[str, Result]) -> str:
    lines = ["# Benchmark results", ""]
    if table := rows(results):
        for cells in [table[0], ["---"] * len(table[0]), *(row.values() for row in table)]:
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    lines += ["", "A spread is from the lowest round to the highest.", ""]
    names_by_setting: dict[str, list[str]] = {}
    for name, result in results.items():
        facts = result.hardware | result.versions
        setting = "; ".join(f"{key} {value}" for key, value in facts.items())
        names_by_setting.setdefault(setting, []).append(f"`{name}`")
    lines += [f"- {', '.join(names)}: {setting}." for setting, names in names_by_setting.items()]
    return "\n".join(lines) + "\n"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def _cells(figure: Figure) -> dict[str, str]:
    suffix = "x" if figure.is_ratio else f" {figure.unit}".rstrip()
    target = "none"
    if figure.at_least is not None:
        target = f">= {figure.at_least:g}{suffix}"
    elif figure.at_most is not None:
        target = f"<= {figure.at_most:g}{suffix}"
    counts = " and ".join(dict.fromkeys(str(len(runs)) for runs in figure.runs.values()))
    spread = f"{number(figure.low)} to {number(figure.high)} in {counts}"
    medians = (f"{name} {number(statistics.median(runs))}" for name, runs in figure.runs.items())
    return {
        "measure": figure.measure,
        "median": number(figure.value) + suffix,
        "spread": "one run" if counts == "1" else spread,
        "target": target,
        "verdict": {True: "met", False: "MISSED", None: ""}[figure.met],
        "from": f"{' / '.join(medians)} {figure.unit}" if figure.is_ratio else "",
    }
