from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.support import tiny
from tests.support.commands import ROOT, logged, on_devices, refusal, results, train, triptych
from tests.support.tasks import task_from
from triptych import evaluate, load
from triptych.core import CoreConfig
from triptych.core.mixers import MIXERS
from triptych.nn.tokens import ControlTokens
from triptych.tasks.language_model.model import LanguageModel, LanguageModelConfig, LanguageModelDescription

ROWS = [[5, 1, 40, 18], [64], [33, 31]]
"""The lengths of the documents in each window."""
CORES = {
    **{name: {"mixer": name} for name in MIXERS},
    "a user's": {"mixer": f"{Path(ROOT, 'examples', 'retention.py')}:Retention"},
    "learned": {"positions": "learned"},
    "rotary": {"positions": "rotary", "window": 7},
    "alibi": {"positions": "alibi"},
}


def check_against_each_document_alone(core, control):
    def model_of(**settings):
        config = LanguageModelConfig(core=CoreConfig(width=8, heads=2, layers=2, **core), **settings)
        return LanguageModel(config, description)

    description = LanguageModelDescription(vocabulary_size=30, max_length=64, text_columns=[], control=control)
    apart, plain = tiny.scrambled(model_of(separate_documents=True)), model_of().eval()
    plain.load_state_dict(apart.state_dict())
    documents = [torch.randint(3, 30, (length,)) for row in ROWS for length in row]
    for document in documents[1:]:  # The first window starts within a document.
        document[0] = control.start if control.frame_documents else control.end
    tokens = torch.cat(documents).view(len(ROWS), -1)
    found, expected = apart(tokens), torch.cat([plain(own[None])[0] for own in documents]).unflatten(0, tokens.shape)
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(plain(tokens), expected, atol=1e-2)
    for logits in (found, expected):
        F.cross_entropy(logits.mT, tokens.roll(1, 1)).backward()
    for ours, theirs in zip(apart.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", CORES)
def test_a_document_has_the_logits_and_gradients_that_it_has_alone(name):
    check_against_each_document_alone(CORES[name] | {"short_convolution": 3}, ControlTokens())


def test_where_documents_have_a_start_token_that_one_parts_them():
    check_against_each_document_alone({}, ControlTokens(frame_documents=True))


@pytest.fixture
def flags(configs, tmp_path):
    rows = [(f"{line} {number}",) for number, line in enumerate(tiny.counting(200).splitlines())]
    table = tiny.write_table(tmp_path / "lines.csv", rows, ["text"])
    return "-c", configs["language_model"], "--data.path", table, "--model.separate_documents=true"


def test_a_teacher_reads_the_documents_apart_as_its_student_does(flags, tmp_path):
    triptych("train", *flags[:-1], "--trainer.max_steps=9", "--run_dir", run := tmp_path / "run")
    module = task_from(*flags[1:], "--model.pretrained", run, "--model.teacher", run).eval()
    batch = module.data.batch_of(next(module.data.plan.shards(0, 0)))
    assert not torch.allclose(module(batch["inputs"]), load(run).network(batch["inputs"]), atol=1e-2)
    # The two have the same weights, so they agree if they read alike.
    assert module.batch_loss(batch).item() == pytest.approx(0, abs=1e-3)


@pytest.mark.slow
def test_a_conversion_compares_the_models_with_the_documents_apart(flags, tmp_path):
    triptych("train", *flags[:-1], "--trainer.max_steps=30", "--run_dir", run := tmp_path / "run")
    same = "--model.core.mixer", f"{ROOT}/benchmarks/own_layers.py:OwnLayers", "--wandb.mode=disabled"
    same += "--layer_steps=1", "--layer_lr=1e-9", "--trainer.max_steps=1", "--trainer.val_check_interval=1"
    command = "convert", run, *flags[2:-1], *same, "--model.optimizer.lr=1e-9", "--run_dir", tmp_path / "new", "--json"
    (report,) = triptych(*command).objects
    packed, apart = (
        evaluate(tmp_path / "new", trust_code=True, separate_documents=on)["metrics"]["test/loss"]
        for on in (False, True)
    )
    assert packed != pytest.approx(apart, abs=1e-4)
    assert [own["metrics"]["loss"] for own in report["models"].values()] == pytest.approx([apart, apart], abs=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("trained_apart", [True, False])
def test_a_run_scores_each_document_as_if_alone(flags, tmp_path, trained_apart):
    training, scoring = (flags, []) if trained_apart else (flags[:-1], ["--separate_documents"])
    triptych("train", *training, "--trainer.max_steps=9", "--run_dir", run := tmp_path / "run")
    texts = ["one two three", "four five", "six"]
    table = tiny.write_table(tmp_path / "new.csv", [(text,) for text in texts], ["text"])
    (report,), model = triptych("evaluate", run, "--data.path", table, *scoring, "--json").objects, load(run)
    end = model.description.control.end
    alone = [torch.tensor([end, *ids, end]) for ids in model.tokenizer.encode(texts)]
    losses = torch.cat([F.cross_entropy(model.network(ids[None, :-1])[0], ids[1:], reduction="none") for ids in alone])
    assert report["metrics"]["test/loss"] == pytest.approx(losses[:-1].mean().item(), rel=1e-5)
    assert triptych("heads", run, "--examples=2", "--json").objects[0]["heads"]
    assert "drop one" in refusal("data", *flags, "--model.compile=true")


@pytest.mark.slow
def test_overlapping_windows_and_an_engine_keep_the_documents_apart_too(flags, tmp_path):
    triptych("train", *flags, "--trainer.max_steps=30", "--run_dir", run := tmp_path / "run")
    triptych("export", run, engine := tmp_path / "engine", "--format=ctranslate2")
    expected, *found = (
        evaluate(place, {"data.path": str(flags[3])}, stride=5, **options)["metrics"]["test/loss"]
        for place, options in [(run, {}), (run, {"separate_documents": True}), (engine, {})]
    )
    assert found == pytest.approx([expected, expected], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_processes_train_as_one_does(flags, tmp_path, strategy):

    flags += ("--trainer.max_steps=6", "--model.core.dropout=0", "--model.core.mixer=gated_delta")
    triptych("train", *flags, "--run_dir", tmp_path / "one")
    train(*flags, *on_devices(2), "--trainer.strategy", strategy, "--run_dir", tmp_path / "two")
    one, two = ([row["train/loss"] for row in logged(tmp_path / n) if "train/loss" in row] for n in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-3)
    assert results(tmp_path / "two")["metrics"] == pytest.approx(results(tmp_path / "one")["metrics"], rel=1e-3)
