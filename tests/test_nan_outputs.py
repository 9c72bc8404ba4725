"""A model that gives NaN has no answer, however it is asked."""

import math

import pytest
import torch

import triptych as api
from tests.support import tiny
from tests.support.commands import logged, refusal, results, triptych
from triptych.core import Stack
from triptych.nn.beam import SearchConfig, beam_search

INPUTS = {
    "translation": "one two",
    "documents": "rain",
    "images": tiny.picture("red"),
    "language_model": "one two",
    "probes": "k1 v2 . k1",
}


@pytest.fixture
def overflow(monkeypatch):
    """Once called, every stack gives NaN from finite weights whenever the condition holds."""
    forward = Stack.forward

    def start(when=lambda stack: True):
        monkeypatch.setattr(Stack, "forward", lambda s, *a, **k: forward(s, *a, **k) * (math.nan if when(s) else 1))

    return start


@pytest.mark.parametrize(
    ("task", "options"),
    [
        *((task, {}) for task in INPUTS),
        ("translation", {"beam_size": 1}),
        ("language_model", {"temperature": 1.0, "top_k": 3, "top_p": 0.9}),
    ],
    ids=str,
)
def test_predicting_and_embedding_raise(trained, overflow, task, options):
    model = api.load(trained(task))
    overflow()
    for call in filter(None, [model, getattr(model, "embed", None)]):
        with pytest.raises(api.InputError, match="gives NaN"):
            call([INPUTS[task]], **options)


@pytest.mark.parametrize("task", INPUTS)
def test_evaluate_gives_no_score(trained, overflow, task):
    run = trained(task)
    overflow()
    assert "gives NaN" in refusal("evaluate", run)


@pytest.mark.parametrize(
    "command", [["predict"], ["attend", "one", "--output=a.html"], ["lens", "one"], ["patch", "one", "two"]], ids=str
)
def test_a_command_prints_one_line_and_no_answer(trained, overflow, command, tmp_path, monkeypatch):
    run = trained("language_model")
    monkeypatch.chdir(tmp_path)
    overflow()
    outcome = triptych(command[0], run, *command[1:], stdin="one", check=False)
    assert ("gives NaN" in outcome.error, outcome.out) == (True, "")


def test_a_nan_in_the_head_alone_is_found(trained):
    model = api.load(trained("documents"))
    model.network.head.output.bias.data[1] = math.nan
    with pytest.raises(api.InputError, match="gives NaN"):
        model(["rain"])


def test_a_search_does_not_pass_over_a_nan_for_a_hypothesis_that_ended_before_it():
    class Stepper:
        steps = 0

        def step(self, tokens):
            self.steps += 1
            return torch.full((len(tokens), 6), math.nan if self.steps > 1 else -math.log(6))

        def select(self, rows):
            pass

    (found,) = beam_search(Stepper(), [9], SearchConfig(beam_size=6), torch.device("cpu"))
    assert [math.isnan(hypothesis.score) for hypothesis in found] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("task", [*INPUTS, "joint"])
def test_a_run_outlives_a_validation_of_nan_and_not_a_test(configs, tmp_path, overflow, task):
    command = "train", "-c", configs[task], "--trainer.max_epochs=2", "--panels.examples=1", "--run_dir"
    overflow(lambda stack: not stack.training and not (tmp_path / "a" / "checkpoints" / "best.ckpt").exists())
    triptych(*command, tmp_path / "a")
    first, second = (row for row in logged(tmp_path / "a") if "validation/loss" in row)
    assert math.isnan(first["validation/loss"])
    assert results(tmp_path / "a")["training"]["best_step"] == second["step"]
    overflow(lambda stack: not stack.training)
    assert "gives NaN on the test split" in refusal(*command, tmp_path / "b")


@pytest.mark.slow
def test_weights_that_hold_a_nan_are_not_quantised(trained, tmp_path):
    model = api.load(trained("documents"))
    model.network.head.hidden.weight.data[0, 0] = math.nan
    model.save(tmp_path / "model")
    assert "NaN" in refusal("export", tmp_path / "model", tmp_path / "int8", "--format=onnx", "--int8")
