"""A quick start as the docs give it, and then its model's predictions and attention against the CPU's."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import triptych
from benchmarks.gpu.parts import Checks, Failed, Setup, within
from benchmarks.gpu.runs import results, short, train

_GOALS = {
    "vit": ("accuracy", 0.88, 1),
    "documents": ("accuracy", 0.84, 1),
    "translation": ("bleu", 95, 101),
    "joint": ("score", 0.85, 1),
    "language-model": ("perplexity", 1, 58),
}
"""The range of a test score, which leaves a margin around that in docs/results.md."""
_LIMIT = 1e-4


def checks(setup: Setup, preset: str) -> Checks:
    @functools.cache
    def run() -> Path:
        flags = [*short(preset), "--trainer.max_steps=2"] if setup.is_rehearsal else ["--wandb.mode=offline"]
        return train(setup, preset, flags)

    return {
        "train": lambda: score(setup, preset, run()),
        "predict": lambda: predictions(setup, run()),
        "attend": lambda: attention(setup, run()),
    }


def score(setup: Setup, preset: str, run: Path) -> str:
    (metric, lowest, highest), found = _GOALS[preset], results(run)
    value, training = found["metrics"][f"test/{metric}"], found["training"]
    detail = f"{metric} {value:.4g} after {training['steps']} steps in {training['precision']}, {training['seconds']} s"
    if setup.is_rehearsal:
        return f"{detail}; too short to judge the score"
    if not lowest <= value <= highest:
        raise Failed(f"{detail}: it should be from {lowest} to {highest}")
    return detail


def predictions(setup: Setup, run: Path) -> str:
    errors = {}
    for model, reference, inputs in _models(setup, run):
        ranked = {"n_best": 2} if "n_best" in model.options else {}  # So that a translation has a score.
        errors |= _differences(model(inputs, **ranked), reference(inputs, **ranked), model.task)
        if "temperature" in model.options:  # Each device has its own generator, so draws can only repeat themselves.
            errors |= _differences(*(model(inputs, temperature=1.0, seed=0) for _ in range(2)), "a seeded draw")
    return f"the same answers; numbers {within(errors, _LIMIT)}"


def attention(setup: Setup, run: Path) -> str:
    errors = {}
    for model, reference, inputs in _models(setup, run):
        view = triptych.attend(model, inputs[0])
        view.save(run / f"{model.task}.html")
        found, expected = (
            {kind: each.weights for kind, each in seen.maps.items()} | seen.attributions
            for seen in (view.attention, triptych.attend(reference, inputs[0]).attention)
        )
        errors |= {f"{model.task}, {name}": float((found[name] - expected[name]).abs().max()) for name in expected}
    return f"weights and attributions {within(errors, _LIMIT)}"


def _models(setup: Setup, run: Path) -> Iterator[tuple[Any, Any, list[str]]]:
    """Each of the run's models on the device and on the CPU, with the test inputs that the run has kept."""
    for path in sorted(run.glob("examples*")):
        inputs = sorted(map(str, path.glob("*.png"))) if path.is_dir() else path.read_text("utf-8").splitlines()
        task = path.stem.partition("-")[2] or None
        yield triptych.load(run, setup.device, task=task), triptych.load(run, "cpu", task=task), inputs


def _differences(found: Any, expected: Any, place: str) -> dict[str, float]:
    """Between the numbers of two results. All else must be equal."""
    if isinstance(expected, float):
        return {place: abs(found - expected)}
    if isinstance(expected, dict | list) and len(found) == len(expected):
        keys = expected if isinstance(expected, dict) else range(len(expected))
        parts = (_differences(found[key], expected[key], f"{place}[{key}]") for key in keys)
        return {name: error for part in parts for name, error in part.items()}
    if found != expected:
        raise Failed(f"{place} is {found!r}, and should be {expected!r}")
    return {place: 0.0}
