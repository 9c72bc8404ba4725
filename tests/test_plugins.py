"""A user's task, network, feed-forward layer, loss and optimiser."""

import importlib
import inspect
import shutil

import pytest
import torch
import yaml
from torch.testing import assert_close

import triptych as api
from tests.support import mishaps, parts, tiny
from tests.support.commands import ROOT, checkpoint, logged, on_devices, refusal, results, train, triptych
from tests.support.mishaps import assert_same_run, stop_here
from tests.support.tasks import count_micro_batches
from triptych._support.plugins import Plugin
from triptych.core import CoreConfig, Stack
from triptych.training.optimizer import build_optimizer
from triptych.training.task_config import OptimizerConfig

EXAMPLES = ROOT / "examples"
EXPERTS = ("--model.core.feedforward_layer.source", f"{EXAMPLES}/mixture_of_experts.py:MixtureOfExperts")
OPTIMISERS = [name for name, kind in vars(torch.optim).items() if inspect.isclass(kind) and name != "Optimizer"]
PLAIN_STEPS = [
    "--model.optimizer.source=torch.optim.SGD",
    "--model.optimizer.lr=0.1",
    "--model.optimizer.schedule=constant",
    "--model.optimizer.warmup=0",
    "--trainer.gradient_clip_val=0",
    "--trainer.max_steps=3",
]


@pytest.fixture
def own(tmp_path):
    return shutil.copy(parts.__file__, tmp_path / "own.py")


@pytest.fixture
def tagging(tmp_path):
    """A copy of the example's config, beside one of its task."""
    shutil.copy(EXAMPLES / "token_tagging.py", tmp_path)
    settings = yaml.safe_load((EXAMPLES / "token_tagging.yaml").read_bytes()) | {"wandb": {"mode": "disabled"}}
    settings["data"] |= {"path": str(EXAMPLES / "token_tagging.csv"), "batch_size": 40}
    settings["trainer"] |= {"max_epochs": 2, "accelerator": "cpu", "precision": "32-true", "log_every_n_steps": 1}
    (tmp_path / "tagging.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "tagging.yaml"


def column(run, name):
    return [row[name] for row in logged(run) if name in row]


@pytest.mark.slow
def test_the_example_task_trains_evaluates_predicts_and_exports(tagging, tmp_path):
    assert len((EXAMPLES / "token_tagging.py").read_text(encoding="utf-8").splitlines()) < 200
    run = tmp_path / "run"
    triptych("train", "-c", tagging, "--run_dir", run, "--trainer.max_epochs", 20)
    # Its metric falls as the model gets better, and so must pick the lowest.
    assert results(run)["metrics"]["validation/error_rate"] == min(column(run, "validation/error_rate")) < 0.02
    assert len(results(run)["code"]["task"]["sha256"]) == len(checkpoint(run)["triptych_module"]["task_sha256"]) == 64
    (tmp_path / "token_tagging.py").unlink()
    assert "--trust_code" in refusal("evaluate", run)
    (scored,) = triptych("evaluate", run, "--trust_code", "--json").objects
    assert scored["metrics"] == pytest.approx({k: v for k, v in results(run)["metrics"].items() if "test/" in k})
    triptych("export", run, tmp_path / "model", "--trust_code")
    tagged = triptych(
        "predict", tmp_path / "model", "--trust_code", stdin="in march we march to bath\n\nhe may order a bath"
    )
    assert tagged.out.splitlines() == ["O DATE O O O PLACE", "", "O O O O O"]


def test_the_example_task_resumes_exactly_and_not_after_an_edit(tagging, tmp_path, monkeypatch):
    command = "-c", tagging, *mishaps.FLAGS, "--run_dir"
    triptych("train", *command, tmp_path / "whole")
    assert stop_here(monkeypatch, 11, *command, tmp_path / "parts").code == 143
    source = tmp_path / "token_tagging.py"
    source.write_text(source.read_text(encoding="utf-8") + "# An edit.\n", encoding="utf-8")
    assert "has been edited" in refusal("train", *command, tmp_path / "parts")
    source.unlink()
    triptych("train", "--resume", tmp_path / "parts", "--trust_code")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.slow
def test_the_example_task_gives_the_same_on_two_processes(tagging, tmp_path):
    command = "-c", tagging, "--model.core.dropout", 0, *PLAIN_STEPS, "--run_dir"
    triptych("train", *command, tmp_path / "one")
    train(*command, tmp_path / "two", *on_devices(2), "--data.num_workers", 1)
    assert_close(checkpoint(tmp_path / "two")["state_dict"], checkpoint(tmp_path / "one")["state_dict"])
    assert results(tmp_path / "two")["metrics"] == pytest.approx(results(tmp_path / "one")["metrics"], abs=1e-4)


@pytest.mark.slow
def test_the_example_task_joins_a_study(tagging, configs, tmp_path):
    rows = api.ablate(
        [tagging, configs["documents"]], {"model.optimizer.lr": [0, 0.01]}, seeds=4, run_dir=tmp_path / "study"
    )
    assert [(row["metric"], row["verdict"]) for row in rows[:2]] == [
        ("validation/error_rate", "baseline"),
        ("validation/error_rate", "better"),
    ]


def test_a_changed_reader_does_not_reuse_the_cache(tagging, tmp_path):
    def examples():
        return sum(triptych("data", "-c", tagging, "--json").objects[0]["splits"].values())

    assert examples() == 400
    source = tmp_path / "token_tagging.py"
    edited = source.read_text(encoding="utf-8").replace("yield Example(", 'if "DATE" in tags: yield Example(')
    source.write_text(edited, encoding="utf-8")
    assert examples() == sum("DATE" in line for line in (EXAMPLES / "token_tagging.csv").read_text().splitlines())


@pytest.mark.parametrize("task", [*tiny.TASKS, pytest.param("joint", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_mixture_of_experts_trains_in_every_task(configs, tmp_path, task):
    epochs = 6 if task == "joint" else 3  # Three tasks share the joint run's steps.
    triptych("train", "-c", configs[task], "--run_dir", tmp_path, *EXPERTS, "--trainer.max_epochs", epochs)
    names = checkpoint(tmp_path)["state_dict"]
    assert all(".experts." in name or ".router." in name for name in names if ".feedforward.sublayer." in name)
    assert results(tmp_path)["metrics"]["validation/loss"] < 0.9 * column(tmp_path, "train/loss")[0]
    assert all(0.25 <= load <= 0.5 for load in column(tmp_path, "train/largest_load"))
    assert len(column(tmp_path, "train/balance_loss")) == results(tmp_path)["training"]["steps"]


@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--trainer.accumulate_grad_batches", 2),
        ("--model.activation_checkpointing", "true"),
        ("--model.split_batches", "true"),
        ("--model.adversarial_noise", 0.1),
        pytest.param(
            (*on_devices(2), "--trainer.accumulate_grad_batches", 2, "--model.activation_checkpointing", "true"),
            marks=pytest.mark.slow,
        ),
        pytest.param((*on_devices(2), "--trainer.strategy", "fsdp2"), marks=pytest.mark.slow),
        pytest.param(("--model.compile", "true"), marks=pytest.mark.slow),
        pytest.param(("--model.compile", "true", "--model.activation_checkpointing", "true"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_an_added_loss_and_a_logged_scalar_follow_their_closed_form(configs, tmp_path, own, monkeypatch, flags):
    count_micro_batches(monkeypatch)
    layer = {"source": f"{own}:Pulled", "args.pull": 2, "layers": [0, 2]}
    command = "-c", configs["documents"], "--run_dir", tmp_path / "run", "--model.core.layers=3", *PLAIN_STEPS, *flags
    command += tuple(f"--model.core.feedforward_layer.{key}={value}" for key, value in layer.items())
    train(*command) if "--trainer.devices" in flags else triptych("train", *command)
    # Each step takes 0.1 · 2 · 2 · level off each of the two layers' level.
    assert column(tmp_path / "run", "train/level") == pytest.approx([1, 0.6, 0.36], rel=1e-5)
    assert column(tmp_path / "run", "train/pull") == pytest.approx([4, 4 * 0.6**2, 4 * 0.36**2], rel=1e-5)
    assert 0.5 < column(tmp_path / "run", "train/loss")[0] - 4 < 2


@pytest.mark.parametrize(
    ("flags", "splits"),
    [
        ((), True),
        (("--model.split_batches", "false"), False),
        (EXPERTS, False),
        (("--model.loss.source", "torch.nn.CrossEntropyLoss"), False),
        ((*EXPERTS, "--model.split_batches", "true"), True),
    ],
    ids=str,
)
def test_a_batch_is_split_unless_a_loss_may_need_it_whole(configs, tmp_path, monkeypatch, flags, splits):
    counts = count_micro_batches(monkeypatch)
    triptych("train", "-c", configs["documents"], "--run_dir", tmp_path, "--trainer.max_epochs", 1, *flags)
    assert (max(counts) > 1) == splits


@pytest.mark.parametrize("name", OPTIMISERS)
@pytest.mark.slow
def test_any_optimiser_of_torch_trains_by_its_path(configs, tmp_path, name):
    command = "train", "-c", configs["documents"], "--run_dir", tmp_path, f"--model.optimizer.source=torch.optim.{name}"
    if name == "SparseAdam":
        assert "sparse gradients" in refusal(*command)
        return
    triptych(*command, "--trainer.max_epochs", 1)
    before = checkpoint(tmp_path)
    triptych("train", "--resume", tmp_path, "--trainer.max_epochs", 2)  # It needs no trust.
    after, reference = checkpoint(tmp_path), getattr(torch.optim, name)([torch.nn.Parameter(torch.ones(2, 2))])
    assert any(reference.defaults.keys() <= group.keys() for group in after["optimizer_states"][0]["param_groups"])
    assert all(weight.isfinite().all() for weight in after["state_dict"].values())
    assert not torch.equal(*(saved["state_dict"]["network.head.output.bias"] for saved in (before, after)))


@pytest.mark.parametrize("task", tiny.TASKS)
def test_a_loss_of_ones_own_takes_the_place_of_the_tasks(configs, tmp_path, own, task):
    command = "train", "-c", configs[task], "--trainer.max_steps", 1, "--run_dir"
    triptych(*command, tmp_path / "plain", "--model.label_smoothing", 0)
    triptych(*command, tmp_path / "own", "--model.loss.source", f"{own}:Weighted", "--model.loss.args.weight", 3)
    for name in ("train/loss", "train/gradient_norm"):
        assert column(tmp_path / "own", name) == pytest.approx([3 * column(tmp_path / "plain", name)[0]], rel=1e-4)


@pytest.mark.parametrize(
    ("key", "name", "argument"),
    [
        ("model.core.feedforward_layer", "Pulled", "pull"),
        ("model.network", "Scaled", "factor"),
        ("model.loss", "Weighted", "weight"),
        ("model.optimizer", "Signs", "share"),
    ],
)
@pytest.mark.slow
def test_each_part_is_used_hashed_kept_and_trusted(configs, tmp_path, own, monkeypatch, key, name, argument):
    command = "-c", configs["documents"], *mishaps.FLAGS, "--trainer.max_epochs=2", f"--{key}.source={own}:{name}"
    triptych("train", *command, "--run_dir", tmp_path / "default")
    command += (f"--{key}.args.{argument}=0.5", "--run_dir")
    triptych("train", *command, tmp_path / "whole")
    assert logged(tmp_path / "whole") != logged(tmp_path / "default")
    assert list(results(tmp_path / "whole")["code"]) == [key]
    stop_here(monkeypatch, 9, *command, run := tmp_path / "parts")
    own.write_text(own.read_text() + "# An edit.\n")  # Its sha256 changes.
    assert "has been edited" in refusal("train", *command, run)
    own.unlink()
    assert "--trust_code" in refusal("train", "--resume", run)
    triptych("train", "--resume", run, "--trust_code")
    assert_same_run(run, tmp_path / "whole")
    is_in_the_model = name in ("Pulled", "Scaled")
    assert triptych("predict", run, stdin="rain", check=False).code == 2 * is_in_the_model
    (scored,) = triptych("evaluate", run, "--trust_code", "--json", "--no_baseline").objects
    assert scored["metrics"]["test/loss"] == pytest.approx(results(run)["metrics"]["test/loss"])


def test_a_module_that_was_edited_after_its_import_is_refused_until_it_is_reloaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "edited_part.py").write_text("class Part:\n    def forward(self):\n        return 1\n")
    old = (module := importlib.import_module("edited_part")).Part
    file.write_text(file.read_text().replace("1", "-1"))
    with pytest.raises(api.InputError, match="edited since it was imported"):
        Plugin.of(old)
    assert b"-1" in Plugin.of(importlib.reload(module).Part).load().text
    with pytest.raises(api.InputError, match="edited since it was imported"):
        Plugin.of(old)


def test_a_class_is_copied_with_the_attributes_that_it_has_now():
    class Signed:
        sign = 1

        def forward(self):
            return self.sign

    Signed.sign, scope = -1, {}
    exec(Plugin.of(Signed).file.read_text(), scope)
    assert scope["Signed"]().forward() == -1


class Wrapped(torch.optim.AdamW):
    def __init__(self, groups, **options):
        super().__init__(groups, **options)


def test_an_optimiser_that_passes_its_arguments_on_gets_the_configs():
    config = OptimizerConfig(source=Plugin.of(Wrapped).source, weight_decay=0.3, betas=(0.1, 0.2))
    groups = build_optimizer(Stack(CoreConfig(layers=1)), config).param_groups
    assert [(group["weight_decay"], group["betas"]) for group in groups] == [(0.3, (0.1, 0.2)), (0, (0.1, 0.2))]
