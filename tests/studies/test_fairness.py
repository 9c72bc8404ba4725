"""Named variants, matched parameters, the control and the search over learning rates."""

import csv
import importlib
import json

import pytest
import yaml

import triptych as api
from tests.support import tiny
from tests.support.commands import ROOT, refusal, results, triptych
from tests.support.studies import arms, record
from triptych.core.mixers import MIXERS
from triptych.studies.records import record_arm
from triptych.studies.report import Report
from triptych.studies.variants import named_variant, read_variants


def variants_file(folder, text):
    (folder / "variants.yaml").write_text(text, encoding="utf-8")
    return folder / "variants.yaml"


def test_variants_have_their_own_settings_and_names_and_combine_with_vary(configs, tmp_path):
    (tmp_path / "mine.py").write_bytes((ROOT / "examples" / "sink_attention.py").read_bytes())
    text = """
        plain:
        no: {model: {core: {attention: {source: "mine.py:SinkAttention", args: {start: 1e-3}}}}, name: A sink}
    """
    named = read_variants(variants_file(tmp_path, text))
    found = arms(configs["documents"], tmp_path, "model.core.heads=1,2", named=named)
    assert [arm.variant.name for arm in found] == ["plain, heads=1", "plain, heads=2", "no, heads=1", "no, heads=2"]
    last = found[-1]
    assert (last.variant.label, last.config.core.heads) == ("A sink, heads=2", 2)
    assert (last.config.core.attention.file, last.config.core.attention.args) == (tmp_path / "mine.py", {"start": 1e-3})


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("[a, b]", "", "should hold names"),
        ("a: rotary", "", "a has 'rotary'"),
        ("a: {}\nb: {}\na: {}", "", "line 3 is not valid YAML: a is given twice"),
        ("a: {model.core.heads: 1, model: {core: {heads: 2}}}", "", "model.core.heads is given twice"),
        ("a: {run_dir: b}", "", "give it to the command"),
        ("a: {}\nb: {}", "", "the same run as a"),
        ("a: {name: X}\nb: {name: X, model.core.heads: 1}", "", "shown as X"),
        ("a: {seed_everything: 1}", "", "cannot set seed_everything"),
        ("a: {model.core.head: 1}", "", "Did you mean model.core.heads"),
        ("a: {model.core.heads: 1}", "--model.core.heads 2", "since a sets it"),
        ("a: {model.core.heads: 1}", "--vary model.core.heads=1,2", "--vary cannot take it"),
        ("a: {model.core.mixer: delta}\nb: {model.core.mixer_args.max_beta: 2}", "", "no argument of 'softmax'"),
        ("a: {model.optimizer.lr: 1}", "--tune", "the same search"),
        ("a: {model.core.feedforward: 9}", "--match", "how parameters are matched"),
        ("a: {}", "--tune 2", "two or more"),
        ("a: {}", "--seeds 5 --max_seeds 4", "from the first round's 5"),
        ("a: {}", "--metric accuracy --margin 1", "one point is 0.01"),
        ("a: {}", "--margin 0", "above 0"),
        ("a: {}", "--baseline b", "--baseline takes one of 'a'"),
        ("a: {}", "--match no", "true or false"),
        ("a: {}", "--tune fast", "multiples of the learning rate"),
        ("a: {model.pooling: cls}", "--control", "class token would see no input"),
    ],
)
def test_an_unfair_or_unclear_study_is_refused(configs, tmp_path, text, flags, message):
    command = "ablate", "-c", configs["documents"], "--variants", variants_file(tmp_path, text), *flags.split()
    assert message in refusal(*command, "--run_dir", tmp_path / "study")
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize(
    ("flags", "tunes", "matches"),
    [
        ("--vary model.core.heads=1,2", True, True),
        ("--vary model.core.heads=1,2 --tune 1 --match false", False, False),
        ("--vary model.optimizer.lr=0.1,0.2", False, True),
        ("--vary model.core.feedforward=8,16", True, False),
    ],
)
def test_an_ablation_tunes_and_matches_unless_it_is_told_not_to(configs, tmp_path, monkeypatch, flags, tunes, matches):
    def stop(arms, design, *_):
        found.append((bool(design.tune), design.match))
        raise SystemExit

    found = []
    monkeypatch.setattr("triptych.studies.study.Study", stop)
    triptych("ablate", "-c", configs["documents"], "--run_dir", tmp_path, *flags.split())
    assert found == [(tunes, matches)]


def test_names_stay_as_typed_and_another_encoding_is_named(tmp_path):
    named = read_variants(variants_file(tmp_path, "1.10: &a {name: 2.50}\n1.1: {<<: *a, name: 3}"))
    assert [(variant.name, variant.label) for variant in named] == [("1.10", "2.50"), ("1.1", "3")]
    (tmp_path / "variants.yaml").write_text("fenêtre: {}", encoding="cp1252")
    with pytest.raises(api.InputError, match="not text in UTF-8"):
        read_variants(tmp_path / "variants.yaml")


def test_a_file_that_hides_the_one_beside_the_variants_is_warned_of(tmp_path, monkeypatch, caplog):
    (inner := tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path)
    for number, text in enumerate(["a = 1", "a = 2"]):
        (tmp_path / "mine.py").write_text("a = 1"), (inner / "mine.py").write_text(text)
        read_variants(variants_file(inner, "a: {model.core.mixer: 'mine.py:A'}"))
        assert caplog.text.count("which differs") == number


def test_variants_that_a_limit_scores_on_other_examples_are_told_apart(configs, tmp_path, monkeypatch):
    rows, variation = tiny.documents(330), "trainer.limit_val_batches=1.0,9999,1,2"
    for split, own in {"train": rows[:30], "test": rows[30:60], "validation": rows[60:]}.items():  # Three batches.
        tiny.write_table(tmp_path / "data" / f"{split}.csv", own)
    flags = [f"--data.path={tmp_path / 'data'}"]
    whole, ample, one, two = found = arms(configs["documents"], tmp_path, variation, overrides=flags)
    assert whole.scored_part == ample.scored_part == ""
    assert len({"", one.scored_part, two.scored_part}) == 3
    stored = {"training": {"parameters": 1, "a_per_second": 1}, "data": {"fingerprint": {"validation": "a"}}}
    monkeypatch.setattr("triptych.storage.run_folder.RunFolder.read_results", lambda _: stored | {"metrics": {}})
    assert len({record_arm(arm, whole, [], [arm.trial(0)], "validation").examples for arm in found}) == 3


@pytest.mark.parametrize(("flag", "other"), [("max_epochs=99", "max_steps"), ("max_steps=9999", "max_epochs")])
def test_a_longer_run_than_the_config_allows_is_warned_of(configs, tmp_path, caplog, flag, other):
    content = yaml.safe_load(configs["documents"].read_text()) | {"trainer": {"max_steps": 5, "max_epochs": 2}}
    (config := tmp_path / "short.yaml").write_text(yaml.safe_dump(content))
    arms(config, tmp_path, "model.core.heads=1", overrides=[f"--trainer.{flag}", f"--trainer.{other}=-1"])
    assert "sooner" not in caplog.text
    arms(config, tmp_path, "model.core.heads=1", overrides=[f"--trainer.{flag}"])
    assert f"trainer.{other} ends the run sooner" in caplog.text


@pytest.mark.slow
def test_every_mixer_and_the_control_is_matched_to_within_two_percent(configs, tmp_path):
    named = [named_variant(name, {"model.core.mixer": name}) for name in MIXERS if name != "none"]
    flags = ["--model.core.feedforward=128"]
    found = arms(configs["probes"], tmp_path, named=named, overrides=flags, match=True, control=True)
    built = [arm.config.build_module(arm.config.build_data()) for arm in found]
    first, *others = (sum(weight.numel() for weight in module.parameters()) for module in built)
    assert others == pytest.approx([first] * len(named), rel=0.02)
    assert len({arm.config.core.feedforward for arm in found}) > 3
    assert (found[-1].config.core.mixer, found[0].config.core.feedforward) == ("none", 128)


@pytest.mark.parametrize("size", [0, 4])
def test_a_convolution_that_only_one_mixer_has_is_warned_of(configs, tmp_path, size):
    flags = [f"--model.core.mixer_args.convolution={size}", "--model.core.short_convolution=2"]
    found = arms(configs["probes"], tmp_path, "model.core.mixer=softmax,delta", overrides=flags)
    records = [record([1, 2], arm.name, has_own_convolution=arm.has_own_convolution) for arm in found]
    assert any("has a short convolution" in warning for warning in Report("", records).warnings) == bool(size)


def test_a_rate_of_the_search_moves_muons_with_it(configs, tmp_path):
    flags = ["--model.optimizer.name=muon", "--model.optimizer.muon_lr=0.002"]
    (arm,) = arms(configs["documents"], tmp_path, "model.core.heads=1", overrides=flags, tune=[1, 3])
    optimizer = arm.trial(0, 0.03).settings["model"]["optimizer"]
    assert (optimizer["lr"], optimizer["muon_lr"]) == pytest.approx((0.03, 0.006))


@pytest.mark.slow
def test_each_variant_trains_with_new_seeds_at_its_best_rate(configs, tmp_path):
    variants = {"plain": {}, "wide": {"name": "Wide", "model.core.width": 128}}
    options = {"variants": variants, "seeds": 2, "tune": [0.001, 1, 1e30], "match": True, "control": True}
    rows = api.ablate(configs["language_model"], None, {"trainer.max_epochs": 2}, tmp_path, **options)
    assert [row["name"] for row in rows] == ["plain", "Wide", "control: no mixing"]
    assert "no feed-forward size brings that within 2%" in rows[1]["findings"]
    for row, stored in zip(rows, json.loads((tmp_path / "report.json").read_bytes())["records"], strict=True):
        folder = tmp_path / "language_model" / row["variant"]
        searched = {
            run.parent.name: results(run)["metrics"] for run in folder.glob("*/seed-0") if (run / "model").is_dir()
        }
        assert not any("test/loss" in metrics for metrics in searched.values())
        best = min(searched, key=lambda name: searched[name]["validation/perplexity"])
        assert (best, stored["search"]["scores"]["1e+28"]) == (f"lr={row['learning_rate']}", None)
        finals = {seed: results(folder / best / f"seed-{seed}") for seed in (1, 2)}
        assert row["values"] == {seed: found["metrics"]["validation/perplexity"] for seed, found in finals.items()}
        optimizer = yaml.safe_load((folder / best / "seed-1" / "config.yaml").read_bytes())["model"]["optimizer"]
        assert optimizer["lr"] == row["learning_rate"]
    with (tmp_path / "report.csv").open(encoding="utf-8", newline="") as file:
        released = "config metric variant seeds mean margin difference difference_margin verdict parameters throughput"
        assert next(csv.reader(file))[:13] == [*released.split(), "unit", "values"]


@pytest.mark.slow
def test_a_forked_run_gives_the_numbers_of_a_command(configs, tmp_path):
    triptych(
        "ablate",
        "-c",
        configs["images"],
        "--vary=model.core.heads=2",
        "--seeds=2",
        "--jobs=1",
        "--tune=1",
        "--run_dir",
        tmp_path,
    )
    alone = api.train(configs["images"], {"seed_everything": 1}, tmp_path / "alone")
    assert results(tmp_path / "images" / "heads=2" / "seed-1")["metrics"] == pytest.approx(alone["metrics"], rel=1e-4)


def test_a_variant_that_cannot_be_matched_keeps_its_feed_forward_layer(configs, tmp_path, caplog):
    found = arms(configs["probes"], tmp_path, "model.core.width=32,128", match=True)
    assert [arm.config.core.feedforward for arm in found] == [48, 48]
    assert "no feed-forward size" in caplog.text


def test_the_control_of_a_step_has_no_step(configs, tmp_path):
    sources = f"model.core.attention.source={ROOT}/examples/sink_attention.py:SinkAttention,null"
    core = arms(configs["probes"], tmp_path, sources, control=True)[-1].config.core
    assert (core.mixer, core.attention.source) == ("none", None)


def test_a_class_that_was_changed_after_its_import_is_refused(configs, tmp_path, monkeypatch):
    (tmp_path / "knob.py").write_text("import torch\nclass Knob(torch.nn.Identity):\n    temperature = 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    (kind := importlib.import_module("knob").Knob).temperature = 9.0
    with pytest.raises(api.InputError, match=r"Knob\.temperature is 9\.0 here and 1\.0 in its file"):
        api.ablate(configs["probes"], {"model.core.attention": [None, kind]}, run_dir=tmp_path)
