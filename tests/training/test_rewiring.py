"""Other attention inside a trained model: scoring it, and training only what is new."""

import numpy as np
import pytest
import torch

import triptych as api
from tests.support import mishaps, tiny
from tests.support.commands import refusal, triptych
from tests.support.published import edit_config, reference
from triptych.core import Visibility
from triptych.core.convolution import ShortConvolution
from triptych.tasks.translation.scorer import Translated, TranslationScorer

LEAKY = """
from torch import nn

class Step(nn.Module):
    def __init__(self, config):
        super().__init__()

    def forward(self, query, key, value, visibility):
        weights = (query @ key.mT).softmax(-1)
        return weights @ value, weights
"""


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(tiny.counting(40))
    return {"data.path": tmp_path / "text.txt", "data.max_length": 24}


def test_a_changed_model_scores_as_one_that_was_published_so(published, tmp_path, text):
    reference(folder := published("llama3")).save_pretrained(other := tmp_path / "other")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (other / name).write_bytes((folder / name).read_bytes())
    edit_config(
        other,
        rope_parameters={
            "rope_type": "yarn",
            "factor": 2.0,
            "original_max_position_embeddings": 16,
            "rope_theta": 20.0,
        },
    )
    report = api.evaluate(folder, text | {"model.core.rotary_scaling": "yarn", "model.core.yarn_factor": 2})
    assert report["changes"] == {"model.core.rotary_scaling": "yarn", "model.core.yarn_factor": 2}
    assert report["metrics"] == pytest.approx(api.evaluate(other, text)["metrics"])
    assert report["unchanged"] == pytest.approx(api.evaluate(folder, text)["metrics"])
    for name, found in report["differences"].items():
        assert found["difference"] == pytest.approx(report["metrics"][name] - report["unchanged"][name])
        assert found["interval"][0] < found["difference"] < found["interval"][1]
    # Pairing takes out what the windows have in common.
    assert np.ptp(report["differences"]["test/perplexity"]["interval"]) < np.ptp(report["intervals"]["test/perplexity"])


@pytest.mark.parametrize("task", ["documents", "images", "translation", "probes"])
def test_a_window_past_every_token_changes_nothing_and_another_mixer_does(trained, task):
    same = api.evaluate(trained(task), {"model.core.window": 5000})["differences"]
    assert all(abs(found["difference"]) < 1e-5 for found in same.values())
    assert api.evaluate(trained(task), {"model.core.mixer": "none"})["differences"]["test/loss"]["difference"] != 0


def test_the_table_and_the_warning_of_untrained_weights(published, text):
    flags = [f"--{key}={value}" for key, value in text.items()]
    outcome = triptych("evaluate", published("llama3"), "--model.core.mixer", "[softmax,delta]", *flags)
    assert "unchanged" in outcome.out
    assert "new and untrained, such as decoder.blocks.1." in outcome.err


def test_what_cannot_be_compared_is_refused(published, text, tmp_path):
    command = ("evaluate", published("gpt2"), *(f"--{key}={value}" for key, value in text.items()))
    assert "model.core.heads cannot change" in refusal(*command, "--model.core.heads=1")
    assert "nothing to compare" in refusal(*command, "--model.core.heads=3")
    assert "rotary_base has no effect" in refusal(*command, "--model.core.rotary_base=30")
    (tmp_path / "leaky.py").write_text(LEAKY)
    assert "leaks the future" in refusal(*command, f"--model.core.attention.source={tmp_path / 'leaky.py'}:Step")


def test_resampled_translations_score_as_sacrebleu_scores_them(trained):
    pairs = tiny.pairs(30)
    records = [Translated(f"{de} eins" * (i % 2) or de, [de], 1.0 + i, 3) for i, (_, de) in enumerate(pairs)]
    scorer, rows = TranslationScorer(api.load(trained("translation"))), np.random.default_rng(0).integers(30, size=30)
    assert scorer.resampler(records)(rows) == pytest.approx(scorer.score([records[row] for row in rows]))


def test_only_the_new_mixer_trains_and_it_resumes(configs, published, tmp_path, monkeypatch):
    changes = ("--model.core.mixer=[softmax,gated_delta]", "--model.frozen_layers=all", "--trainer.max_steps=5")
    command = ("-c", configs["language_model"], "--model.pretrained", published("llama3"), *changes, *mishaps.FLAGS)
    triptych("train", *command, "--run_dir", tmp_path / "whole")
    mishaps.stop_here(monkeypatch, 2, *command, "--run_dir", tmp_path / "parts")
    triptych("train", "--resume", tmp_path / "parts", "--trust_code")
    mishaps.assert_same_run(tmp_path / "parts", tmp_path / "whole")
    tuned, original = (api.load(model).network.state_dict() for model in (tmp_path / "whole", published("llama3")))
    moved = {name for name in original if not torch.equal(tuned[name], original[name])}
    assert moved == {name for name in original if name.startswith("decoder.blocks.1.self_attention.sublayer.")}


@pytest.mark.parametrize(("name", "task"), [("llama3", "language_model"), ("bert", "documents")])
def test_a_new_convolution_passes_the_copied_projections_on_and_a_trained_one_stays(
    configs, published, tmp_path, name, task
):
    def convolutions(start, folder, *flags):
        flags += ("--model.probe_first=false",) * (task == "documents")  # Or the start could be the best checkpoint.
        triptych("train", "-c", configs[task], "--model.pretrained", start, *flags, "--run_dir", tmp_path / folder)
        parts = api.load(tmp_path / folder, "cpu").network.modules()
        return [part for part in parts if isinstance(part, ShortConvolution)]

    swap, still = "--model.core.mixer=[gated_delta,mamba2]", ("--model.optimizer.lr=0", "--trainer.max_steps=1")
    for part, passes in zip(convolutions(published(name), "swapped", swap, *still), (True, False), strict=True):
        x = torch.randn(2, 9, len(part.weight), generator=torch.Generator().manual_seed(0))
        assert torch.equal(part(x, Visibility(causal=task == "language_model")), x) == passes  # Mamba-2 copies none.
    trained, _ = convolutions(published(name), "trained", swap, "--trainer.max_steps=5")
    assert not torch.equal(trained.weight, trained.identity())
    assert torch.equal(convolutions(tmp_path / "trained", "again", *still)[0].weight, trained.weight)


def test_a_convolution_before_the_mixers_of_a_trained_model_changes_nothing_at_first(published, text):
    report = api.evaluate(published("gpt2"), text | {"model.core.short_convolution": 3})
    assert report["metrics"]["test/loss"] == pytest.approx(report["unchanged"]["test/loss"], rel=1e-6)
