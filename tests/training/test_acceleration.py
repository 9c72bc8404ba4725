import pytest
import torch
from lightning import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import tiny
from tests.support.commands import checkpoint, logged, triptych
from tests.support.tasks import count_micro_batches, task_from
from triptych.training.acceleration import TensorFloat32, compile_training
from triptych.training.module import TaskModule

VARIANTS = [
    ["positions=rotary", "qk_norm=true", "key_value_heads=1", "activation=swiglu"],
    ["positions=relative", "window=2", "gated_output=true", "norm=rms"],
]
STEADY = "--model.core.dropout=0", "--model.optimizer.epsilon=1e-3", "--trainer.max_steps=6"


def compiled_graphs(task):
    """Their number after each batch of an epoch. With fullgraph, a graph break raises."""
    torch.compiler.reset()
    counter, counts = CompileCounterWithBackend("eager"), []
    batches = list(task.data.train_dataloader())
    expected = [task.summed_loss(batch) for batch in batches]
    compile_training(task.network, backend=counter, fullgraph=True)
    for batch, loss in zip(batches, expected, strict=True):
        assert_close(task.summed_loss(batch), loss, atol=1e-3, rtol=1e-4)
        counts.append(counter.frame_count)
    return counts


@pytest.mark.parametrize("name", tiny.TASKS)
def test_a_model_compiles_whole_and_not_again_for_each_batch(configs, name):
    counts = compiled_graphs(task_from(configs[name], *STEADY).train())
    assert len(counts) >= 6
    assert 1 <= counts[-1] <= 3


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ["documents", "images"])
def test_variants_compile_whole_too(configs, name, variant):
    flags = [f"--model.core.{setting}" for setting in variant]
    assert 1 <= compiled_graphs(task_from(configs[name], *STEADY, *flags).train())[-1] <= 3


def assert_same_run(first, second):
    assert_close(checkpoint(first)["state_dict"], checkpoint(second)["state_dict"], atol=1e-4, rtol=1e-3)
    for ours, theirs in zip(logged(first), logged(second), strict=True):
        for name in ("train/loss", "train/gradient_norm"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3)


@pytest.mark.slow
def test_a_compiled_run_trains_as_an_eager_one_does(configs, tmp_path):
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for compiles in ("true", "false"):
        flags = "--model.compile", compiles, "--run_dir", tmp_path / compiles, "--panels.examples=1"
        triptych("train", "--config", configs["translation"], *STEADY, *flags, "--trainer.max_steps=2")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert_same_run(tmp_path / "true", tmp_path / "false")


@pytest.mark.parametrize(("name", "accumulate"), [("joint", 1), ("language_model", 2)])
@pytest.mark.slow
def test_a_split_batch_trains_as_a_whole_one_does(configs, tmp_path, monkeypatch, name, accumulate):
    flags = "--config", configs[name], *STEADY, "--trainer.accumulate_grad_batches", accumulate
    triptych("train", *flags, "--run_dir", tmp_path / "whole")
    counts = count_micro_batches(monkeypatch)
    triptych("train", *flags, "--run_dir", tmp_path / "split")
    assert min(counts) > 1
    assert_same_run(tmp_path / "whole", tmp_path / "split")


class Waits(TorchDispatchMode):
    """Notes the operations whose result the host would have to wait for on a GPU."""

    def __init__(self):
        super().__init__()
        self.operations, self.waits = 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operations += 1
        by_mask = func.overloadpacket is torch.ops.aten.index and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        is_dynamic = torch.Tag.dynamic_output_shape in func.tags and func.overloadpacket is not torch.ops.aten.index
        if by_mask or is_dynamic or torch.Tag.data_dependent_output in func.tags:
            self.waits.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("name", "optimizer"), [("joint", "muon"), ("language_model", "adamw")])
def test_a_step_never_reads_a_value_back(configs, tmp_path, monkeypatch, name, optimizer):
    watch, step = Waits(), TaskModule.optimizer_step

    def watched(*arguments):
        with watch:
            step(*arguments)

    monkeypatch.setattr(TaskModule, "optimizer_step", watched)
    flags = "--model.optimizer.name", optimizer, "--model.optimizer.average_decay=0.9", "--trainer.max_steps=6"
    triptych("train", "--config", configs[name], *flags, "--run_dir", tmp_path)
    assert watch.operations > 1000
    assert watch.waits == []


def test_the_choice_of_a_gpus_kernel_stays_in_one_graph(configs, monkeypatch):
    monkeypatch.setattr("triptych.core.attention._may_use_cudnn", lambda query: True)
    task = task_from(configs["language_model"], *STEADY, "--model.activation_checkpointing=true")
    assert 1 <= compiled_graphs(task.train())[-1] <= 3


@pytest.mark.parametrize("allowed", [True, False])
def test_tf32_is_the_settings_in_training_and_off_in_evaluation(allowed):
    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    class Noting(BoringModel):
        def step(self, batch):
            seen.add((self.training, *switches()))
            return super().step(batch)

    seen, before = set(), switches()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(accelerator="cpu", fast_dev_run=True, callbacks=[TensorFloat32(allowed)], **quiet)
    trainer.fit(Noting())
    trainer.test(Noting().eval(), verbose=False)
    assert seen == {(True, allowed, allowed), (False, False, False)}
    assert switches() == before
