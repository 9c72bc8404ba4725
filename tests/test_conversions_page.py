import pytest

from benchmarks import conversion_tables as tables
from benchmarks.conversions import layers_of, read_records


def record(before, after, score="loss"):
    models = {"original": {"metrics": {score: before}}, "converted": {"metrics": {score: after}}}
    return {"models": models, "minutes": 7.2, "processor": "a CPU", "threads": 1, "commit": "a" * 40}


def mixers(**losses):
    return {
        f"mixers/{name}/{seed}": record(3, loss + seed / 1000) for name, loss in losses.items() for seed in range(3)
    }


def test_the_page_says_what_the_records_do():
    text = tables.PAGE.read_text(encoding="utf-8")
    assert "written by benchmarks/conversion_tables.py" in text
    assert tables.page(read_records()) == text


@pytest.mark.parametrize(
    ("study", "found", "cells"),
    [
        ("distilgpt2", record(50, 52, "perplexity"), ["50.0", "52.0 (+4.0%)"]),
        ("minilm", record(0.9, 0.88, "accuracy"), ["90.0", "88.0 (−2.0)"]),
    ],
)
def test_a_perplexity_changes_by_a_share_and_an_accuracy_by_points(study, found, cells):
    (row,) = tables.targets_table({f"{study}/gated_delta/0": found}).rows
    assert row[2:] == [*cells, "", "", "", "7"]


def test_a_pair_that_a_small_study_decides_is_kept_or_named():
    converted = tables.mixer_records(mixers(own=3, gated_delta=3.1, delta=3.25, mamba2=3.2, linear=3.3))
    small = tables.mixer_records(mixers(gated_delta=3.1, delta=3.4, mamba2=3.2, linear=3.3))
    (row,) = tables.agreement_table(converted, {"small": (small, "mixers")}).rows
    assert row == ["small", "6", "5 (83%)", "linear against delta"]


def test_the_mixers_get_verdicts_against_the_originals_own_layers():
    text = "\n".join(tables.generated_part(mixers(own=3, gated_delta=3.1, linear=3.3)))
    assert "▼ +0.100" in text
    assert "| the quick suite | 1 | 1 (100%) |" in text
    assert "| the medium suite's largest size | 1 | 1 (100%) |" in text


def test_a_control_replaces_the_layers_that_gated_delta_did():
    chosen = {"dinov2/gated_delta/0": {"layers": [{"mixer": name} for name in ("softmax", "softmax", "gated_delta")]}}
    assert layers_of("dinov2", "gated_delta", {}) == (["gated_delta"], 6)
    assert layers_of("dinov2", "none", chosen) == (["softmax", "softmax", "none"], None)
    with pytest.raises(SystemExit, match="gated_delta first"):
        layers_of("dinov2", "none", {})
