"""`model.teacher`, against losses that are written out."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import triptych as api
from tests.support import tiny
from tests.support.commands import ROOT, checkpoint, finish, refusal, results, start, triptych
from tests.support.tasks import task_from
from triptych.nn import token_divergence

TASKS = ["language_model", "translation", "probes", "documents", "images"]


@pytest.fixture(scope="module")
def teacher(configs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teachers")

    def trained(task):
        if not (folder / task).exists():
            flags = "--trainer.max_steps=6", "--model.core.width=16", "--seed_everything=1"
            triptych("train", "-c", configs[task], *flags, "--run_dir", folder / task)
        return folder / task

    return trained


def first_batch(module):
    return module.data.batch_of(next(module.data.plan.shards(0, 0)))


def test_the_divergence_in_chunks_has_the_value_and_gradients_of_the_whole(monkeypatch):
    monkeypatch.setattr(token_divergence, "chunk_size", lambda table: 4)
    own = [torch.randn(shape, requires_grad=True) for shape in ((3, 5, 8), (11, 8))]
    theirs, is_counted = (torch.randn(3, 5, 6), torch.randn(11, 6)), torch.rand(3, 5) > 0.3
    student, wanted = (F.log_softmax(F.linear(*side)[is_counted] / 2, -1) for side in (own, theirs))
    losses = [
        token_divergence.summed_token_divergence(*own, theirs, is_counted, 2.0),
        4 * F.kl_div(student, wanted, reduction="sum", log_target=True),
    ]
    assert_close(*([loss, *torch.autograd.grad(3 * loss, own)] for loss in losses), rtol=1e-4, atol=1e-4)


def test_with_several_labels_a_copy_of_the_teacher_has_no_loss(configs, tmp_path):
    rows = [(text, f"{label};{number % 2}") for number, (text, label) in enumerate(tiny.documents())]
    data = "--data.path", tiny.write_table(tmp_path / "rows.csv", rows), "--data.label_separator=;"
    triptych("train", "-c", configs["documents"], *data, "--trainer.max_steps=2", "--run_dir", old := tmp_path / "old")
    module = task_from(configs["documents"], *data, "--model.pretrained", old, "--model.teacher", old).eval()
    assert module.description.classes.multilabel
    assert module.batch_loss(first_batch(module)).item() == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("task", TASKS)
def test_the_loss_weighs_the_teachers_outputs_and_the_labels(configs, teacher, task):
    flags = "--model.teacher", teacher(task), "--model.teacher_weight=0.75", "--model.teacher_temperature=2"
    module = task_from(configs[task], *flags)
    batch = first_batch(module)
    *inputs, targets = (batch[key] for key in module.batch_keys)
    is_counted = targets != module.ignored_target if module.causal_key else slice(None)
    own, wanted = (network(*inputs)[is_counted] / 2 for network in (module, api.load(teacher(task), "cpu").network))
    divergence = 4 * (wanted.softmax(-1) * (wanted.log_softmax(-1) - own.log_softmax(-1))).sum()
    assert_close(module.batch_loss(batch), 0.75 * divergence + 0.25 * module.summed_loss(batch), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("task", ["documents", "images"])
def test_the_loss_weighs_the_teachers_features_and_the_labels(configs, teacher, task):
    flags = "--model.teacher_target=features", "--model.teacher_weight=0.75", "--model.core.width=16"
    module = task_from(configs[task], "--model.teacher", teacher(task), *flags)
    batch, original, read = first_batch(module), api.load(teacher(task), "cpu").network, []
    for network in module.network, original:
        with network.head.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])):
            network(batch["inputs"])
    error = ((read[0] - read[1]).norm(dim=-1) / read[1].norm(dim=-1)).square().sum()
    assert_close(module.batch_loss(batch), 0.75 * error + 0.25 * module.summed_loss(batch), rtol=1e-4, atol=1e-4)


def test_a_teacher_is_neither_saved_nor_counted_and_a_run_needs_the_same_one_to_resume(configs, teacher, tmp_path):
    copy = shutil.copytree(teacher("documents"), tmp_path / "teacher")
    command = "train", "-c", configs["documents"], "--model.teacher", copy, "--model.optimizer.schedule=constant"
    command += ("--model.optimizer.warmup=1",)
    for name, steps in [("whole", 4), ("parts", 2), ("parts", 4)]:
        triptych(*command, f"--trainer.max_steps={steps}", "--run_dir", tmp_path / name)
    whole, parts = (checkpoint(tmp_path / name)["state_dict"] for name in ("whole", "parts"))
    assert_close(whole, parts, rtol=0, atol=0)
    plain = task_from(configs["documents"])
    assert whole.keys() == plain.state_dict().keys()
    assert results(tmp_path / "whole")["training"]["parameters"] == sum(map(torch.numel, plain.parameters()))

    shutil.rmtree(copy)
    assert api.evaluate(tmp_path / "parts")["metrics"]
    shutil.copytree(tmp_path / "whole", copy)
    assert "has changed" in refusal(*command, "--trainer.max_steps=6", "--run_dir", tmp_path / "parts")


@pytest.mark.parametrize(
    ("task", "flags", "cause"),
    [
        ("language_model", ["--data.tokens=bytes"], "has other tokens"),
        ("documents", ["--data.exclude_classes=[sport]"], "and the data has"),
        ("images", ["--data.image_size=4"], "another size"),
        ("probes", ["--data.symbols=20"], "another kind of input"),
        ("documents", ["--model.teacher_target=layers"], "needs the width and depth"),
        ("documents", ["--model.teacher_target=features"], "needs the width and the pooling"),
        ("documents", ["--model.teacher_target=features", "--model.core.width=16"], "leave a new head untrained"),
        ("language_model", ["--model.teacher_target=features"], "is for document and image classifiers"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(configs, teacher, tmp_path, task, flags, cause):
    assert cause in refusal(
        "train", "-c", configs[task], "--model.teacher", teacher(task), *flags, "--run_dir", tmp_path
    )


@pytest.mark.parametrize("task", ["documents", "language_model"])
def test_a_teacher_that_was_trained_on_the_held_out_examples_is_refused(configs, tmp_path, task):
    command = "train", "-c", configs[task], "--data.tokens=bytes", "--trainer.max_steps=1", "--run_dir"
    triptych(*command, tmp_path / "teacher")
    command = *command, tmp_path / "student", "--model.teacher", tmp_path / "teacher", "--data.split_seed=1"
    assert "model.teacher was trained on" in refusal(*command)
    triptych(*command, "--data.allow_seen=true")


def test_a_teachers_own_code_needs_trust(configs, tmp_path):
    command = "train", "-c", configs["language_model"], "--trainer.max_steps=1", "--run_dir"
    triptych(*command, tmp_path / "teacher", "--model.core.mixer", ROOT / "examples" / "retention.py:Retention")
    command = *command, tmp_path / "student", "--model.teacher", tmp_path / "teacher"
    assert "--trust_code" in refusal(*command)
    triptych(*command, "--trust_code")


def test_a_layers_error_is_its_share_of_the_residual_stream_over_the_real_tokens(configs, teacher):
    start = "--model.pretrained", teacher("documents"), "--model.teacher", teacher("documents")
    module = task_from(configs["documents"], *start, "--model.teacher_target=layers", "--model.core.mixer=linear")
    batch, original, expected = first_batch(module), api.load(teacher("documents"), "cpu").network, 0
    (old,), (new,) = (network.encoder.blocks for network in (original, module.network))
    calls = []
    old.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[:2]))
    for row in batch["inputs"]:
        original(row[row != module.description.control.pad][None])
        wanted, found = (block.self_attention(*calls[-1], None) for block in (old, new))
        expected += ((found - wanted).norm(dim=-1) / (calls[-1][0] + wanted).norm(dim=-1)).square().mean()
    assert_close(module.batch_loss(batch), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "strategy"), [("language_model", "fsdp2"), ("documents", "ddp")])
def test_two_ranks_learn_what_one_does(configs, teacher, tmp_path, task, strategy):
    command = "train", "-c", configs[task], "--model.teacher", teacher(task), "--trainer.max_steps=3"
    command += "--model.core.dropout=0", "--model.teacher_weight=0.5", "--model.optimizer.epsilon=1e-3"
    command += ("--data.token_dropout=0",) * (task == "documents")
    triptych(*command, "--run_dir", tmp_path / "one")
    finish(start(*command[1:], "--trainer.devices=2", f"--trainer.strategy={strategy}", "--run_dir", tmp_path / "two"))
    weights = (api.load(tmp_path / name, "cpu").network.state_dict() for name in ("one", "two"))
    assert_close(*weights, rtol=1e-3, atol=1e-4)
