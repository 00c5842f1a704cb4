"""Aligned plain text."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence

WIDTH = 100


def print_pairs(pairs: Mapping[str, object]) -> None:
    _print_aligned(pairs.items())


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    if rows:
        print()
        header = [name.replace("_", " ").upper() for name in rows[0]]
        _print_aligned([header, *(row.values() for row in rows)])


def print_wrapped(words: Iterable[str], indent: int = 0) -> None:
    wrapper = textwrap.TextWrapper(
        WIDTH, " " * indent, " " * (indent + 4), break_long_words=False, break_on_hyphens=False
    )
    print(wrapper.fill(" ".join(words)))


def _print_aligned(rows: Iterable[Iterable[object]]) -> None:
    cells = [[f"{x:.1f}" if isinstance(x, float) else str(x) for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
