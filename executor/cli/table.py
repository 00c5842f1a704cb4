"""Aligned plain text."""

from collections.abc import Iterable, Mapping, Sequence


def print_pairs(pairs: Mapping[str, object]) -> None:
    _print_aligned(pairs.items())


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    if rows:
        print()
        header = [name.replace("_", " ").upper() for name in rows[0]]
        _print_aligned([header, *(row.values() for row in rows)])


def _print_aligned(rows: Iterable[Iterable[object]]) -> None:
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
