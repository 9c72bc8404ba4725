"""The size dial, and studies at several sizes."""

import json
from collections import Counter

import numpy as np
import pytest
import yaml
from scipy import stats

import triptych as api
from tests.support.commands import refusal, results, triptych
from tests.support.studies import arms, record
from triptych.errors import InputError
from triptych.runs.config import parse_config
from triptych.runs.run import Run
from triptych.storage.config_files import read_config
from triptych.studies import statistics
from triptych.studies.comparisons import compare
from triptych.studies.report import Report, write_report
from triptych.studies.trends import trends_of


def parsed(config, *flags):
    return parse_config([read_config(config)], flags)


def test_a_size_is_the_same_run_as_its_settings_written_out(configs):
    steps = "--trainer.check_val_every_n_epoch=null", "--model.optimizer.name=muon"
    small = ["--trainer.max_steps=10", "--trainer.val_check_interval=5", "--model.optimizer.muon_lr=0.02"]
    small += ["--model.decoder_layers=3", "--model.core.key_value_heads=2", "--checkpoint.plateau_steps=7"]
    small += ["--model.optimizer.warmup=3"]
    large = ["--trainer.max_steps=40", "--trainer.val_check_interval=20", "--model.optimizer.muon_lr=0.005"]
    large += ["--model.decoder_layers=6", "--model.core.key_value_heads=8", "--checkpoint.plateau_steps=28"]
    large += ["--model.core={width: 128, heads: 8, layers: 2, feedforward: 192}"]
    large += ["--trainer.max_epochs=12", "--model.optimizer.lr=0.0025", "--model.optimizer.warmup=12"]
    config = configs["translation"]
    assert parsed(config, "--size=4", *steps, *small).settings == parsed(config, *steps, *large).settings


def test_a_decoder_within_a_joint_model_grows_too(configs):
    config = parsed(configs["joint"], "--size=4", "--model.translation.decoder_layers=3")
    assert config.model.translation.decoder_layers == 6


@pytest.mark.parametrize("task", ["documents", "images", "language_model", "probes", "joint"])
def test_stored_settings_do_not_grow_again(configs, task):
    config = parsed(configs[task], "--size=2")
    assert (config.core.width, config.core.head_width) == (64, 16)
    assert parse_config([config.settings]).settings == config.settings


def test_the_epochs_that_the_data_decides_follow_the_size_too(configs):
    runs = [Run(parsed(configs["documents"], "--trainer.max_epochs=null", f"--size={size}")) for size in (1, 2)]
    for run in runs:
        run.check()
    assert runs[1].trainer.max_epochs == 2 * runs[0].trainer.max_epochs


def test_the_printed_config_is_the_run_that_the_size_gives(configs):
    flags = "--trainer.max_epochs=null", "--size=2"
    (run := Run(parsed(configs["documents"], *flags))).check()
    printed = yaml.safe_load(triptych("train", "-c", configs["documents"], *flags, "--print_config").out)
    assert parse_config([printed]).settings == run.config.settings


def test_a_stored_run_is_not_made_larger_again(configs, tmp_path):
    triptych("train", "-c", configs["documents"], "--size=2", "--trainer.max_steps=1", "--run_dir", tmp_path)
    assert "drop --size" in refusal("train", "--resume", tmp_path, "--size=2")


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        ("1.25", "would make model.core.heads 2.5: choose a multiple of 0.5"),
        ("0", "must be from"),
        (".nan", "must be from"),
    ],
)
def test_a_size_that_cannot_be_built_is_refused(configs, size, cause):
    with pytest.raises(InputError, match=cause):
        parsed(configs["documents"], f"--size={size}")


def test_a_size_with_too_few_layers_for_a_pattern_is_named_as_the_cause(configs):
    with pytest.raises(InputError, match=r"size 0\.5 has too few layers for 2 mixers"):
        parsed(configs["language_model"], "--size=0.5", "--model.core.layers=2", "--model.core.mixer=[gla,softmax]")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--vary=size=1,2"], "use --sizes"),
        (["--vary=model.core.norm=layer,rms", "--sizes=1,2", "--size", "2"], "overridden by --sizes"),
        (["--vary=model.core.norm=layer,rms", "--sizes=1,1.0"], "repeats a size"),
    ],
)
def test_a_study_takes_its_sizes_in_one_way(configs, tmp_path, flags, cause):
    assert cause in refusal("ablate", "-c", configs["documents"], "--run_dir", tmp_path, *flags)


def test_variants_are_matched_within_each_size(configs, tmp_path):
    planned = arms(configs["language_model"], tmp_path, "model.core.mixer=softmax,none", sizes=[2, 1], match=True)
    assert [(arm.config_name, arm.config.core.width) for arm in planned] == [("a", 32)] * 2 + [("a-size-2", 64)] * 2
    small, its_match, large, other_match = (arm.parameters for arm in planned)
    assert (its_match, other_match) == pytest.approx((small, large), rel=0.02)
    assert large > 2 * small


def ladder(gaps, noise, generator, seeds=8):
    """The margin is 0.01."""
    return [
        record(mean + noise * generator.normal(size=seeds), name, config=f"a{size}", **facts)
        for size, gap in zip((1, 4), gaps, strict=True)
        for name, mean in (("base", 0.5), ("other", 0.5 + gap))
        for facts in [{"task": "a", "size": size, "title": f"A, size {size}", "operations": 10**12 * size**3}]
    ]


@pytest.mark.parametrize(
    ("gaps", "noise", "verdict"),
    [
        ((0.02, 0.1), 0.002, "grows"),
        ((0, -0.1), 0.002, "grows"),
        ((-0.1, -0.02), 0.002, "closes"),
        ((0.1, 0.1), 0.002, "holds"),
        ((-0.1, 0.1), 0.002, "reverses"),
        ((0.2, 0.21), 0.05, "undecided"),
    ],
)
def test_a_trend_says_what_became_of_the_gap(gaps, noise, verdict):
    (trend,) = trends_of(compare(ladder(gaps, noise, np.random.default_rng(0))))
    assert trend.verdict == verdict
    assert abs(trend.change.mean - (gaps[1] - gaps[0])) < trend.change.half_width


def test_a_steady_gap_is_seldom_said_to_change_nor_a_moving_one_to_hold():
    generator = np.random.default_rng(0)

    def verdicts(gaps, noise):
        return Counter(trends_of(compare(ladder(gaps, noise, generator)))[0].verdict for _ in range(500))

    steady, moving = verdicts((0.2, 0.2), 0.03), verdicts((0.2, 0.21), 0.003)
    assert 0 < steady["grows"] + steady["closes"] <= 25
    assert moving["holds"] <= 25 < moving["grows"]


def test_the_change_has_welchs_error_and_freedom():
    first, second = np.random.default_rng(0).normal(size=(2, 9)) * [[1], [3]]
    gaps = [statistics.Difference(own.mean(), stats.sem(own), len(own) - 1, len(own)) for own in (first[:5], second)]
    found, expected = statistics.between(*gaps), stats.ttest_ind(first[:5], second, equal_var=False)
    assert (found.mean / found.error, found.freedom) == pytest.approx((expected.statistic, expected.df))


def test_every_form_of_the_report_has_the_trend_and_the_scores_by_compute(tmp_path):
    report = Report("Sizes", ladder((-0.1, -0.02), 0.002, np.random.default_rng(0)))
    write_report(report, tmp_path / "report")
    for suffix in ("html", "md", "csv", "tex"):
        assert "closes" in (tmp_path / f"report.{suffix}").read_text(encoding="utf-8")
    (panel,) = report.curves["-scaling"].panels
    assert (panel.title, panel.lines["other"].x) == ("A", [1e12, 64e12])
    assert panel.lines["other"].y == pytest.approx([0.4, 0.48], abs=0.002)


@pytest.mark.slow
def test_a_bench_at_two_sizes_reuses_the_runs_of_the_first(configs, tmp_path):
    suite = {"tasks": {"text": {"config": str(configs["language_model"])}}, "seeds": 2, "tune": [1]}
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    options = {"run_dir": tmp_path / "study", "suite": tmp_path / "suite.yaml", "cost": False}
    api.bench("linear", **options)
    first = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("results.json")}
    rows = api.bench("linear", sizes=[1, 2], **options)["comparisons"]
    assert first == {path: path.stat().st_mtime_ns for path in (tmp_path / "study" / "text").rglob("results.json")}
    assert [(row["size"], row["trend"]) for row in rows if row["variant"] == "linear"] == [(1, None), (2, "undecided")]

    triptych("train", "-c", configs["language_model"], "--size", 2, "--run_dir", tmp_path / "alone")
    alone, baseline = results(tmp_path / "alone"), rows[3]
    assert baseline["values"]["0"] == pytest.approx(alone["metrics"][baseline["metric"]], rel=1e-3)
    assert baseline["operations"] == pytest.approx(alone["training"]["operations"], rel=0.05)
