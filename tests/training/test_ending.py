"""A run that trains until it is solved or has stopped improving."""

import numpy as np
import pytest

from tests.support import mishaps
from tests.support.commands import logged, refusal, results, train, triptych
from tests.support.mishaps import assert_same_run, stop_here
from triptych.runs.ending import is_plateau

FLAT = ("--checkpoint.plateau_steps", 12, "--checkpoint.plateau_gain", 5, "--trainer.max_epochs", 9)
"""No probe's loss falls by so much, so this run ends at its third validation, after 18 steps."""


def first_plateau(loss_at, steps=400, gain=0.02):
    losses = [(step, loss_at(step)) for step in range(100, 6001, 100)]
    return next((losses[n][0] for n in range(len(losses)) if is_plateau(losses[: n + 1], steps, gain)), None)


def test_a_plateau_lasts_for_its_steps_and_for_a_third_of_the_run():
    assert first_plateau(lambda step: 1.0) == 500
    assert first_plateau(lambda step: max(1.0, 3 - step / 200)) == 800
    assert first_plateau(lambda step: max(1.0, 3 - step / 1000)) == 3000
    assert first_plateau(lambda step: 1 - step / 10_000) is None


def test_noise_is_no_progress_and_a_spike_is_no_plateau():
    random = np.random.default_rng(0)
    assert max(first_plateau(lambda step: 1 + random.normal(0, 0.01)) for _ in range(100)) <= 1500
    assert first_plateau(lambda step: 1 - step / 10_000 + (step == 2000)) is None


@pytest.mark.parametrize(
    ("flags", "ending", "steps"),
    [
        (FLAT, "plateau", 18),
        ((*FLAT, "--trainer.max_epochs", 3), "plateau", 18),
        ((*FLAT, "--trainer.max_epochs", 2), "cap", 12),
        (("--checkpoint.solved_at", 0.99), "cap", 18),
        ((*FLAT, "--trainer.limit_val_batches", 0, "--trainer.max_epochs", 1), None, 6),
    ],
    ids=str,
)
def test_the_results_say_what_ended_the_run(configs, tmp_path, flags, ending, steps):
    triptych("train", "-c", configs["probes"], *flags, "--run_dir", tmp_path)
    training = results(tmp_path)["training"]
    assert (training.get("ending"), training["steps"]) == (ending, steps)


@pytest.mark.parametrize(("metric", "best"), [("accuracy", max), ("loss", min)])
def test_a_run_stops_one_validation_after_it_is_solved(configs, tmp_path, metric, best):
    command = ("train", "-c", configs["probes"], "--checkpoint.monitor", metric, "--trainer.max_epochs", 6)
    triptych(*command, "--run_dir", tmp_path / "whole")
    assert "ending" not in results(tmp_path / "whole")["training"]
    scores = {row["step"]: row[key] for row in logged(tmp_path / "whole") if (key := f"validation/{metric}") in row}
    step = best(list(scores)[:4], key=scores.get)
    target = scores[step] + (1e-5 if best is min else -1e-5)
    triptych(*command, "--checkpoint.solved_at", target, "--run_dir", tmp_path / "solved")
    training = results(tmp_path / "solved")["training"]
    assert (training["ending"], training["steps"]) == ("solved", step + 6)


@pytest.mark.parametrize(
    ("flags", "ending", "steps"), [(FLAT, "plateau", 18), (("--checkpoint.solved_at", 0), "solved", 12)], ids=str
)
def test_the_ending_is_the_same_across_resumes_and_a_higher_cap(configs, tmp_path, monkeypatch, flags, ending, steps):
    command = ("-c", configs["probes"], *mishaps.FLAGS, *flags, "--run_dir")
    triptych("train", *command, tmp_path / "whole")
    for step in (7, steps):
        assert stop_here(monkeypatch, step, *command, tmp_path / "parts").code == 143
    triptych("train", *command, tmp_path / "parts")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    triptych("train", *command, tmp_path / "parts", "--trainer.max_epochs", 20)
    training = results(tmp_path / "parts")["training"]
    assert (training["ending"], training["steps"]) == (ending, steps)


@pytest.mark.slow
def test_all_ranks_end_together(configs, tmp_path):
    train("-c", configs["probes"], *FLAT, "--trainer.devices", 2, "--run_dir", tmp_path)
    training = results(tmp_path)["training"]
    assert (training["ending"], training["steps"], training["devices"]) == ("plateau", 18, 2)


@pytest.mark.parametrize("flag", ["plateau_steps=0", "plateau_gain=0", "solved_at=.nan"])
def test_an_ending_that_cannot_be_reached_is_refused(configs, tmp_path, flag):
    message = refusal("train", "-c", configs["probes"], f"--checkpoint.{flag}", "--run_dir", tmp_path)
    assert f"checkpoint.{flag.partition('=')[0]} must be" in message
