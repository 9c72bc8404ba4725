import json
import shutil
from pathlib import Path

import pytest
import yaml

import triptych as api
from tests.support.commands import ROOT, refusal, results, triptych
from triptych.core.mixers import MIXERS
from triptych.runs.config import parse_config
from triptych.studies import bench
from triptych.studies.mechanisms import known_mechanisms
from triptych.studies.suite import SUITES, Suite

MINE = """
import torch
from triptych.core import Mixer
from triptych.core.mixers import DeltaNet

class Hiding(DeltaNet):
    def __init__(self, core, kind, layer):
        super().__init__(core, kind, layer)

class Mean(Mixer):
    kinds = ("decoder",)

    def forward(self, x, visibility, *, state=None):
        state = {} if state is None else state
        total = x.cumsum(1) + state.get("total", 0)
        state["total"] = total[:, -1:]
        return total * 0.1

class Peek(Mixer):
    def forward(self, x, visibility, *, state=None):
        return x.mean(1, keepdim=True).expand_as(x)
"""


@pytest.fixture
def suite(configs, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "longer.yaml").write_text("longer: {trainer.max_steps: 99}")
    tasks = {
        "recall": {"config": str(configs["probes"]), "metrics": ["accuracy", "accuracy_4x"], "without_rotary": "none"},
        "documents": {"config": str(configs["documents"]), "title": "Topics"},
    }
    tasks["recall"]["settings"] = {"model.core": {"short_convolution": 2, "positions": "rotary"}}
    content = {"tasks": tasks, "seeds": 2, "tune": [0.5, 1], "cost_lengths": [8, 16]}
    (tmp_path / "suite.yaml").write_text(
        yaml.safe_dump(content | {"settings": {"trainer.max_epochs": 2}}, sort_keys=False)
    )
    return "--suite", tmp_path / "suite.yaml", "--run_dir", tmp_path / "study"


@pytest.fixture
def planned(suite, monkeypatch):
    """The arms of a command, by task and mechanism."""

    def plan(*arguments):
        def stop(arms, *_):
            found.update({(arm.config_name, arm.variant.name): arm for arm in arms})
            raise SystemExit

        found = {}
        monkeypatch.setattr(bench, "Study", stop)
        return found, triptych("bench", *arguments, *suite).err

    return plan


def test_every_built_in_mixer_has_a_display_name():
    assert all(known_mechanisms()[name].label != name for name in MIXERS)


@pytest.mark.parametrize("name", SUITES)
def test_the_suites_have_valid_settings_and_no_other_way_to_mix_tokens(name):
    suite = Suite.read(name)
    assert len(suite.tasks) == {"quick": 10, "medium": 3, "full": 10}[name]
    for task in suite.tasks:
        config = parse_config(suite.layers(task, trust_code=False))
        model = config.settings["model"]
        assert config.core.layers >= 2  # As a hybrid needs.
        assert (model.get("stem", "patch"), model.get("bigram_buckets", 0)) == ("patch", 0)
        is_quick_text = name == "quick" and task == "language_model"
        has_none = is_quick_text or config.spec.name in ("translation", "images")
        assert bool(config.core.short_convolution) != has_none


@pytest.mark.slow
def test_a_mechanism_is_fitted_to_each_task_or_left_out_with_the_reason(planned, tmp_path):
    arms, warnings = planned("--trainer.max_steps", 3, "delta", f"{tmp_path}/mine.py:Mean")
    assert [arms[task, "delta"].config.core.mixer_args for task in ("recall", "documents")] == [{"convolution": 0}] * 2
    assert (arms["recall", "Mean"].config.core.positions, arms["recall", "delta"].config.core.positions) == (
        "none",
        "rotary",
    )
    assert ("documents", "Mean") not in arms
    assert "Not run: documents with Mean: The mixer Mean is for 'decoder' only" in warnings
    assert "Mean does not take rotary positions" in warnings


@pytest.mark.slow
def test_another_baseline_comes_first_reuses_every_run_and_drops_the_tasks_that_it_lacks(planned, tmp_path):
    usual, _ = planned("delta", "gla")
    other, _ = planned("gla", "--baseline", "delta")
    assert [name for task, name in other if task == "recall"] == ["delta", "softmax", "gla", "none"]
    assert {key: arm.folder for key, arm in other.items()} == {key: arm.folder for key, arm in usual.items()}
    assert {task for task, _ in planned("gla", "--baseline", f"{tmp_path}/mine.py:Mean")[0]} == {"recall"}


@pytest.mark.slow
def test_runs_are_found_again_by_all_that_decides_them_and_by_nothing_else(planned, tmp_path):
    def folders(*arguments):
        arms, _ = planned(*arguments, "--tasks=recall")
        return [(arms["recall", name].folder, arms["recall", name].start_like) for name in ("softmax", "none", "Mean")]

    first = folders(f"{tmp_path}/mine.py:Mean")
    moved = shutil.copy(tmp_path / "mine.py", tmp_path / "moved.py")
    assert folders("gla", f"{moved}:Mean", "--wandb.mode=offline") == first
    moved.write_text(MINE.replace("0.1", "0.2"))
    assert [a == b for a, b in zip(folders(f"{moved}:Mean"), first, strict=True)] == [True, True, False]
    assert not any(place in first for place in folders(f"{tmp_path}/mine.py:Mean", "--trainer.max_epochs=1"))


@pytest.mark.slow
def test_an_edit_to_a_file_that_a_mechanism_imports_renews_its_runs(planned, tmp_path, monkeypatch):
    (tmp_path / "bench_scale.py").write_text("SCALE = 0.1")
    (tmp_path / "bench_layers.py").write_text("from bench_scale import SCALE" + MINE.replace("0.1", "SCALE"))
    (tmp_path / "sub.py").write_text("from bench_layers import Mean\nclass Sub(Mean): pass")
    assert "on PYTHONPATH" in refusal("bench", f"{tmp_path}/sub.py:Sub")
    monkeypatch.syspath_prepend(tmp_path)

    def folders():
        return {arm.folder for arm in planned(f"{tmp_path}/sub.py:Sub", "--tasks=recall")[0].values()}

    first = folders()
    (tmp_path / "bench_scale.py").write_text("SCALE = 0.2")
    assert [folder.name[:3] for folder in folders() - first] == ["Sub"]


@pytest.mark.parametrize(
    ("file", "renewed"),
    [("visibility.py", ["softmax", "gla", "none"]), ("gla.py", ["gla"]), ("mamba2.py", []), ("verdicts.py", [])],
)
@pytest.mark.slow
def test_an_edit_to_triptych_renews_the_runs_that_it_may_change(planned, monkeypatch, file, renewed):
    def folders():
        return {name: arm.folder for (_, name), arm in planned("gla", "--tasks=documents")[0].items()}

    before, read = folders(), Path.read_text
    monkeypatch.setattr(
        Path, "read_text", lambda path, *args, **more: read(path, *args, **more) + "#" * (path.name == file)
    )
    assert [name for name, folder in folders().items() if folder != before[name]] == renewed


@pytest.mark.slow
def test_a_subclass_is_treated_as_its_parent(planned, tmp_path):
    (tmp_path / "sub.py").write_text("from triptych.core.mixers import DeltaNet\nclass Same(DeltaNet): pass")
    arms, _ = planned("delta", f"{tmp_path}/sub.py:Same", "--tasks=recall")
    assert arms["recall", "Same"].parameters == arms["recall", "delta"].parameters


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("deltanet", "deltanet is no mechanism. Give one of 'softmax'"),
        ("{}/mine.py:Peek", "Peek leaks the future"),
        ("{}/mine.py:Hiding", "Hiding inherits the short convolution of DeltaNet"),
        ("{}/mine.py:Nope", "has no Nope"),
        ("{}/mine.py:Mean --tasks documents", "for 'decoder' only"),
        ("gla --tasks recal", "--tasks takes some of 'recall'"),
        ("gla --model.core.mixer delta", "would be overridden"),
        ("gla --model.core.widht 8", "Did you mean model.core.width"),
        ("gla --baseline deltanet", "deltanet is no mechanism"),
        ("gla --seeds 0", "at least 1"),
        ("{}/longer.yaml", "share their data and their training time"),
        ("gla --model.core.attention.source torch.nn.Identity", "must have plain softmax"),
        ("{}/missing.yaml", "does not exist"),
    ],
)
def test_what_cannot_be_benched_is_refused_before_anything_trains(suite, tmp_path, arguments, message):
    assert message in refusal("bench", *arguments.format(tmp_path).split(), *suite)
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize("entry", ["seeds: 0", "max_seeds: 4", "tune: [2]"])
def test_a_suites_impossible_budget_is_refused_by_its_file_and_key(tmp_path, entry):
    (path := tmp_path / "suite.yaml").write_text(f"{entry}\ntasks: {{a: {{config: probe-recall.yaml}}}}")
    assert f"{path}: {entry.partition(':')[0]} " in refusal("bench", "gla", "--suite", path)


@pytest.mark.slow
def test_a_step_gets_its_verdicts_and_the_next_mechanism_reuses_the_baseline(suite, tmp_path):
    study, step = tmp_path / "study", f"{ROOT}/examples/sink_attention.py:SinkAttention"
    (report,) = triptych("bench", step, *suite, "--json").objects
    names = ["Softmax", "SinkAttention", "No mixing (control)"]
    assert [row["name"] for row in report["comparisons"]] == names * 3
    assert list(report["costs"]) == names
    for row in report["comparisons"]:
        (folder,) = (study / row["config"]).glob(f"{row['variant']}-*")
        for seed, value in row["values"].items():
            assert results(folder / f"lr={row['learning_rate']}" / f"seed-{seed}")["metrics"][row["metric"]] == value
    for name in ("report", "report-learning", "report-lengths", "report-cost"):
        assert (study / f"{name}.pdf").read_bytes().startswith(b"%PDF")

    written = {file: file.stat().st_mtime_ns for file in study.glob("*/*/*/*/train.log")}
    mine = {"mine": {"name": "Mine", "model.core.qk_norm": True}}
    second = api.bench(mine, run_dir=study, suite=suite[1], cost=False)
    assert all(file.stat().st_mtime_ns == time for file, time in written.items())
    assert second["comparisons"][0] == report["comparisons"][0]
    assert second == json.loads((study / "report.json").read_bytes())
    assert (second["comparisons"][1]["name"], (study / "report-cost.pdf").exists()) == ("Mine", False)
