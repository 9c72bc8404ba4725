"""Mixers in whole runs: every task, resuming, several processes, storing and exporting."""

import math
import re
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from tests.cli.test_export import INPUTS
from tests.support import mishaps, tiny
from tests.support.commands import ROOT, checkpoint, on_devices, refusal, results, train, triptych
from tests.support.tasks import task_from
from tests.training.test_acceleration import STEADY, compiled_graphs
from tests.training.test_devices import assert_same_to_rounding, exact
from triptych import InputError, attend, load
from triptych import train as train_in_python
from triptych.core.mixers import MIXERS
from triptych.nn.tokens import pad
from triptych.storage.config_files import read_config
from triptych.testing import check_attention

slow = pytest.mark.slow
NEW = [name for name in MIXERS if name != "softmax"]
OPTIONS = (
    "short_convolution=3",
    "positions=rotary",
    "yarn_factor=2",
    "yarn_length=8",
    "score_cap=3",
    "attention_sinks=true",
)
ALL_AT_ONCE = (
    *(f"--model.core.mixer=[{','.join(MIXERS)}]", f"--model.core.layers={len(MIXERS)}"),
    *(f"--model.core.{option}" for option in OPTIONS),
)
SIGNED = {"gla", "mamba2", "delta", "gated_delta", "kda", "delta_product", "differential"}
QUICK = {("mamba2", "images"), ("latent", "language_model")}


def stack_mixers(model):
    return {type(part.self_attention.sublayer) for part in model.network.modules() if hasattr(part, "self_attention")}


@pytest.mark.parametrize(
    ("name", "task"),
    [pytest.param(name, task, marks=[slow] * ((name, task) not in QUICK)) for name in NEW for task in tiny.TASKS],
)
def test_a_mixer_learns_and_its_run_predicts(configs, tmp_path, name, task):
    # A class token that sees no patch could learn nothing.
    flags = ["--model.pooling=mean"] * (task == "images" and name == "none")
    flags += ["--trainer.max_epochs=12"] * (task == "documents")  # Its epochs have only seven steps.
    flags += [f"--model.core.mixer={name}", "--panels.examples=1", "--trainer.check_val_every_n_epoch=3"]
    outcome = triptych("train", "-c", configs[task], "--run_dir", tmp_path, *flags)
    assert "warning" not in outcome.err
    model = load(tmp_path)
    assert stack_mixers(model) == {MIXERS[name]}
    assert results(tmp_path)["metrics"]["test/loss"] < 0.9 * math.log(len(getattr(model, "classes", model.tokenizer)))
    assert len(model(INPUTS[task])) == len(INPUTS[task])
    shown = attend(model, INPUTS[task][1 % len(INPUTS[task])]).attention
    weights = shown.map().scaled().weights
    assert weights.min() >= 0 or name in SIGNED
    assert all(part.min() >= 0 and part.max() <= 1.001 for part in [weights.abs(), *shown.attributions.values()])


@slow
def test_all_mixers_train_jointly_and_resume_exactly(configs, tmp_path, monkeypatch):
    command = ("-c", configs["joint"], *ALL_AT_ONCE, *mishaps.FLAGS, "--trainer.max_steps=9", "--run_dir")
    command = ("--model.translation.search.max_length=4", *command)
    triptych("train", *command, tmp_path / "whole")
    assert mishaps.stop_here(monkeypatch, 4, *command, tmp_path / "parts").code == 143
    triptych("train", "--resume", tmp_path / "parts", "--trust_code")
    mishaps.assert_same_run(tmp_path / "parts", tmp_path / "whole")


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_all_mixers_on_two_processes_match_one(configs, tmp_path, strategy):
    command = (*exact(configs, "translation"), *ALL_AT_ONCE, "--trainer.max_steps=2", "--model.search.max_length=4")
    triptych("train", *command, *on_devices(1), "--run_dir", tmp_path / "one")
    train(*command, *on_devices(2), "--trainer.strategy", strategy, "--run_dir", tmp_path / "many")
    assert_same_to_rounding(tmp_path / "many", tmp_path / "one")


@slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_all_mixers_train_in_bf16_with_checkpointed_activations(configs, tmp_path, precision):
    flags = (f"--trainer.precision={precision}", "--model.activation_checkpointing=true", "--trainer.max_epochs=1")
    triptych("train", "-c", configs["language_model"], *ALL_AT_ONCE, *flags, "--run_dir", tmp_path)
    assert results(tmp_path)["metrics"]["test/loss"] < 0.8 * math.log(len(load(tmp_path).tokenizer))


@slow
def test_all_mixers_compile_whole(configs):
    assert compiled_graphs(task_from(configs["images"], *STEADY, *ALL_AT_ONCE).train())[-1] <= 3


def test_onnx_export_is_refused_by_name(configs, tmp_path):
    triptych(
        "train", "-c", configs["documents"], "--trainer.max_steps=1", "--model.core.mixer=gla", "--run_dir", tmp_path
    )
    assert "mixer gla has no ONNX" in refusal("export", tmp_path, tmp_path / "out", "--format=onnx")
    assert not (tmp_path / "out").exists()


@slow
@pytest.mark.parametrize("task", ["documents", "images"])
def test_the_other_mixers_match_in_onnx(configs, tmp_path, task):
    exported = [name for name, mixer in MIXERS.items() if mixer.exports]
    flags = *ALL_AT_ONCE, f"--model.core.mixer=[{','.join(exported)}]", f"--model.core.layers={len(exported)}"
    triptych("train", "-c", configs[task], "--trainer.max_steps=2", *flags, "--run_dir", tmp_path / "run")
    triptych("export", tmp_path / "run", tmp_path / "out", "--format=onnx")
    model, session = load(tmp_path / "out", "cpu"), onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx")
    for count in (1, 2, 5):
        encoded = model.encode(INPUTS[task][:count])
        feed = {"tokens": pad(encoded).numpy()} if task == "documents" else {"pixels": np.stack(encoded)}
        expected = (model.logits(encoded) / model.temperature).softmax(1)
        np.testing.assert_allclose(session.run(None, feed)[0], expected, atol=1e-4)


@slow
def test_a_users_mixer_in_a_pattern_is_stored_trusted_and_hashed(configs, tmp_path, monkeypatch):
    source, run = shutil.copy(ROOT / "examples" / "retention.py", tmp_path / "mine.py"), tmp_path / "run"
    flags = f"--model.core.mixer=[softmax,{source}:Retention]", "--model.core.mixer_args.shortest_memory=2"
    command = ("-c", configs["language_model"], *flags, "--model.core.layers=2", *mishaps.FLAGS, "--run_dir", run)
    assert mishaps.stop_here(monkeypatch, 2, *command).code == 143
    source.write_text(source.read_text() + "# Edited.\n")
    assert "has been edited" in refusal("train", *command)
    source.unlink()
    assert "trust_code" in refusal("train", "--resume", run)
    triptych("train", "--resume", run, "--trust_code")
    assert len(read_config(run / "config.yaml")["model"]["core"]["mixer_sha256"][1]) == 64
    assert checkpoint(run)["state_dict"]["network.decoder.blocks.1.self_attention.sublayer.rate"][0] == 0.5
    with pytest.raises(InputError, match="trust_code"):
        load(run)
    triptych("export", run, tmp_path / "model", "--trust_code")
    assert load(tmp_path / "model", trust_code=True)(["one two"]) == load(run, trust_code=True)(["one two"])


def test_a_mixer_that_leaks_stops_the_run(configs, tmp_path):
    source = (ROOT / "examples" / "retention.py").read_text().replace("weights.tril()", "weights.tril(1)")
    (tmp_path / "mine.py").write_text(source)
    flags = f"--model.core.mixer={tmp_path / 'mine.py'}:Retention", "--run_dir", tmp_path / "run"
    assert "a later token changes an earlier output" in refusal("train", "-c", configs["language_model"], *flags)


def recent(score, batch, head, query, key):
    return score - 0.5 * (query - key).abs()


@slow
def test_a_score_mod_trains_from_python_and_leaves_cross_attention_alone(configs, tmp_path):
    train_in_python(configs["translation"], {"model.core.attention": recent, "trainer.max_steps": 2}, run_dir=tmp_path)
    layers = [part for part in load(tmp_path, trust_code=True).network.modules() if hasattr(part, "has_own_step")]
    assert {part.kind: part.has_own_step for part in layers} == {"encoder": True, "decoder": True, "cross": False}


@pytest.mark.parametrize(
    "name", ["gated_delta", pytest.param("latent", marks=slow), pytest.param("linear", marks=slow)]
)
def test_beam_search_scores_are_those_of_a_whole_pass(configs, tmp_path, name):
    flags = f"--model.core.mixer={name}", "--model.core.short_convolution=2", "--model.search.length_penalty=0"
    triptych(
        "train", "-c", configs["translation"], *flags, "--trainer.check_val_every_n_epoch=3", "--run_dir", tmp_path
    )
    model = load(tmp_path)
    sources = model.encode([source for source, _ in tiny.pairs(8)])
    best = [beam[0] for beam in model.hypotheses(sources, model.config.search)]
    losses = [loss for loss, _ in model.losses(sources, [found.tokens for found in best])]
    assert_close(torch.tensor([-found.score for found in best]), torch.tensor(losses), atol=1e-3, rtol=1e-3)


def mixer_in_the_docs(folder, right="", wrong=""):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "mixers.md").read_text(encoding="utf-8"), re.DOTALL)
    (code,) = [block for block in blocks if "class MyMixer" in block]
    (folder / "mine.py").write_text(code.replace(right, wrong), encoding="utf-8")
    return f"{folder / 'mine.py'}:MyMixer"


def test_the_mixer_in_the_docs_passes_the_checker(tmp_path):
    assert check_attention(mixer_in_the_docs(tmp_path), length=32) is None


def test_a_decay_in_place_of_its_logarithm_stops_the_run(configs, tmp_path):
    flags = f"--model.core.mixer={mixer_in_the_docs(tmp_path, 'logsigmoid', 'sigmoid')}", "--run_dir", tmp_path / "run"
    assert "MyMixer: A log_decay reaches" in refusal("train", "-c", configs["language_model"], *flags)


def test_a_run_warns_of_a_gate_that_is_never_used(configs, tmp_path):
    mixer = mixer_in_the_docs(tmp_path, "visibility, log_decay", "visibility, None")
    flags = f"--model.core.mixer={mixer}", "--trainer.max_steps=1", "--run_dir", tmp_path / "run"
    assert "MyMixer breaks unused weights" in triptych("train", "-c", configs["documents"], *flags).err
    assert "'forget.weight'" in results(tmp_path / "run")["attention"]["broken_invariants"][0]
