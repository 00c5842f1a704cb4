"""The benchmarks' arithmetic and their report. Nothing here is timed."""

import dataclasses
import json
import math

import pytest
from safetensors import safe_open

from benchmarks import race, report
from benchmarks.catalog import collect
from benchmarks.figures import amount, ratio
from benchmarks.scaling import multiply_adds
from tests.checkpoints import tiny_checkpoint


def result(*figures, error=None, commit="abc"):
    return report.Result(list(figures), error, "today", 1.0, {"cores": 2}, {"commit": commit})


def breaks_midway():
    yield amount("first", [1], "s")
    raise RuntimeError("the peer died")


def test_a_ratio_is_of_the_medians_and_its_spread_is_over_the_rounds():
    figure = ratio("speed", ("ours", [10, 40, 30]), ("peer", [10, 10, 20]), "tokens/s", at_least=3)
    assert (figure.value, figure.low, figure.high, figure.met) == (3, 1, 4, True)
    unpaired = ratio("time", ("ours", [2, 6]), ("peer", [1, 2, 4]), "s", at_most=1.5)
    assert (unpaired.value, unpaired.low, unpaired.high, unpaired.met) == (2, 0.5, 6, False)
    assert amount("no target", [1, 2], "s").met is None


def test_a_run_replaces_its_own_result_and_keeps_the_others(tmp_path):
    kept = result(ratio("trip", ("peer", [40, 44]), ("ring", [4, 4]), "us", at_least=20))
    report.record(tmp_path, "ring", kept)
    report.record(tmp_path, "wait", result(amount("stale", [9], "ms")))
    new = result(amount("fresh", [1, 2, 9], "ms", at_most=2), commit="def")
    report.record(tmp_path, "wait", new)

    assert report.load(tmp_path) == {"ring": kept, "wait": new}
    lines = (tmp_path / report.TABLE_FILE).read_text().splitlines()
    assert lines[4:6] == [
        "| ring | trip | 10.5x | 10 to 11 in 2 | >= 20x | MISSED | peer 42 / ring 4 us |",
        "| wait | fresh | 2 ms | 1 to 9 in 3 | <= 2 ms | met |  |",
    ]
    assert lines[-2:] == ["- `ring`: cores 2; commit abc.", "- `wait`: cores 2; commit def."]


def test_only_an_engine_that_is_slow_and_far_behind_sits_out_the_later_rounds(monkeypatch):
    def engine(seconds_a_prompt):
        return lambda prompts, n: (seconds_a_prompt * len(prompts), [[0] * n for _ in prompts])

    monkeypatch.setattr(race, "PAUSE", 0)
    rates = race.race({"ours": engine(1), "close": engine(2), "far": engine(4)}, rounds=3)
    assert [key for key, runs in rates.items() if len(runs) != 3] == [("far", 16)]
    rows = report.rows({"tokens": result(*race.compare(rates, "ours", "far", None, None))})
    assert [row["spread"] for row in rows] == ["4 to 4 in 3", "4 to 4 in 3 and 1"]


def test_results_from_different_machines_are_not_pooled():
    here, later = result(), result(commit="def")
    assert report.shared_hardware({"ring": here, "llama": later}) == {"cores": 2}
    elsewhere = dataclasses.replace(here, hardware={"cores": 4})
    with pytest.raises(ValueError, match="`ring` and `tokens` ran on different hardware"):
        report.shared_hardware({"ring": here, "llama": later, "tokens": elsewhere})


def test_a_failure_is_reported_with_the_figures_that_came_before_it():
    figures, error = collect(f"{__name__}:breaks_midway")
    first, failure = report.rows({"broken": result(*figures, error=error)})
    assert first["median"] == "1 s"
    assert (failure["verdict"], failure["from"]) == ("FAILED", "RuntimeError: the peer died")


def test_a_token_needs_a_multiply_add_for_each_weight_and_two_for_each_key(tmp_path):
    folder = tiny_checkpoint(tmp_path, "llama", tie_word_embeddings=True)
    config = json.loads((folder / "config.json").read_text())
    with safe_open(folder / "model.safetensors", "numpy") as file:
        names = file.keys()
        shapes = [file.get_slice(name).get_shape() for name in names]
    weights = sum(math.prod(shape) for shape in shapes if len(shape) == 2)
    for_each_key = 2 * config["num_hidden_layers"] * config["hidden_size"]
    assert multiply_adds(config, 99, 100) == weights + 100 * for_each_key
