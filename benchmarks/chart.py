"""Draws the headline figures in a folder of results, as chart.svg and chart.png: FOLDER.

It runs in the environment that has matplotlib, and leaves out what has not been measured.
"""

import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import report

RACES = ("llama", "tokens", "bfloat16")
OURS = ("stepring", "stepring bfloat16", "ring", "sleeping ring")
NOT_DRAWN = ("baseline",)
OUR_COLOUR, PEER_COLOUR, INK = "#1f6fd0", "#aab2bd", "#24292f"
COLUMNS = 2


class Panel(NamedTuple):
    title: str
    unit: str
    benchmarks: tuple[str, ...]
    measure: str  # how the measures of its figures start or end


PANELS = (
    Panel("SmolLM2-135M, batch 1", "tokens/s, more is better", RACES, "batch 1"),
    Panel("SmolLM2-135M, batch 16", "tokens/s, more is better", RACES, "batch 16"),
    Panel("Start to first token", "seconds, less is better", ("startup",), "start to"),
    Panel("1 KiB round trip", "microseconds, less is better", ("ring",), "1 KiB"),
)


def main(folder: Path) -> None:
    results = report.load(folder)
    filled = [(panel, bars) for panel in PANELS if (bars := _bars(panel, results))]
    for suffix in "svg", "png":
        (folder / f"chart.{suffix}").unlink(missing_ok=True)
    if not filled:
        return
    used = {
        name: results[name] for panel, _ in filled for name in panel.benchmarks if name in results
    }
    try:
        hardware = report.shared_hardware(used)
    except ValueError as error:
        sys.exit(f"There is no chart: {error}")
    matplotlib.rcParams.update({"font.size": 10, "text.color": INK, "svg.hashsalt": "stepring"})
    rows = -(-len(filled) // COLUMNS)
    chart = Figure(figsize=(9, 2.3 * rows + 0.4), layout="constrained")
    chart.get_layout_engine().set(hspace=0.1, wspace=0.06, w_pad=0.12, h_pad=0.08)
    for index, (panel, bars) in enumerate(filled, 1):
        _draw(chart.add_subplot(rows, COLUMNS, index), panel, bars)
    note = (
        f"{hardware['cores']} cores of {hardware['cpu']}. Medians, with the lowest and highest run."
    )
    chart.supxlabel(note, fontsize=9)
    chart.savefig(folder / "chart.svg", metadata={"Date": None})
    chart.savefig(folder / "chart.png", dpi=150)


def _bars(panel: Panel, results: dict[str, report.Result]) -> dict[str, list[float]]:
    """A contender that ran in several benchmarks has all of those runs."""
    bars: dict[str, list[float]] = {}
    for name in filter(results.__contains__, panel.benchmarks):
        runs = {}
        for figure in results[name].figures:
            if figure.measure.startswith(panel.measure) or figure.measure.endswith(panel.measure):
                runs |= figure.runs
        for contender, values in runs.items():
            if contender not in NOT_DRAWN:
                bars.setdefault(contender, []).extend(values)
    return dict(sorted(bars.items(), key=lambda bar: not bar[0].startswith("stepring")))


def _draw(axes: Axes, panel: Panel, bars: dict[str, list[float]]) -> None:
    for row, (name, runs) in enumerate(bars.items()):
        median = statistics.median(runs)
        axes.barh(row, median, 0.66, color=OUR_COLOUR if name in OURS else PEER_COLOUR)
        axes.plot([min(runs), max(runs)], [row, row], color=INK, linewidth=1, marker="|", ms=5)
        place = {"xytext": (5, 0), "textcoords": "offset points", "va": "center"}
        axes.annotate(report.number(median), (max(runs), row), **place)
    axes.set_yticks(range(len(bars)), list(bars))
    margin = max(0, 5 - len(bars)) / 2  # so that bars are equally thick in every panel
    axes.set_ylim(len(bars) - 0.5 + margin, -0.5 - margin)
    axes.set_xlim(0, 1.18 * max(map(max, bars.values())))
    axes.set_title(panel.title, loc="left", fontweight="bold", fontsize=11)
    axes.set_xlabel(panel.unit, fontsize=9)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
