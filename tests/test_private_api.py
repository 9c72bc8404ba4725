"""Each use of a private API does what it is there for. A release of Lightning or torch that changes one fails here."""

import re
import sys

import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, StrategyRegistry
from torch.utils.flop_counter import FlopCounterMode

from tests.support.commands import ROOT
from triptych._support import private_api, private_torch

pytestmark = pytest.mark.filterwarnings("ignore")


def trainer(**options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return Trainer(**quiet | {"accelerator": "cpu", "limit_train_batches": 3, "limit_val_batches": 0} | options)


class Places(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen.append((trainer.current_epoch, batch_idx, private_api.next_batch(trainer)))


def test_added_callbacks_run_for_the_epochs_that_are_set_and_see_the_next_batch():
    own = trainer(max_epochs=9)
    private_api.add_callbacks(own, [places := Places()])
    private_api.set_max_epochs(own, 2)
    own.fit(BoringModel())
    assert places.seen == [(*divmod(step, 3), divmod(step + 1, 3)) for step in range(6)]


@pytest.mark.parametrize(("epoch", "batch"), [(0, 2), (1, 0), (1, 1)])
def test_a_placed_loop_goes_on_from_that_batch(tmp_path, epoch, batch):
    first = trainer(max_epochs=1)
    first.fit(BoringModel())
    first.save_checkpoint(tmp_path / "a.ckpt")
    checkpoint = torch.load(tmp_path / "a.ckpt")
    private_api.place_loop(checkpoint, epoch, batch, 3)
    torch.save(checkpoint, tmp_path / "a.ckpt")
    trainer(max_epochs=2, callbacks=[places := Places()]).fit(BoringModel(), ckpt_path=tmp_path / "a.ckpt")
    assert [3 * place[0] + place[1] for place in places.seen] == list(range(3 * epoch + batch, 6))


def test_the_logging_interval_is_the_trainers():
    assert private_api.logging_interval(trainer(log_every_n_steps=7)) == 7


def test_the_strategies_are_changed_as_their_own_arguments_would():
    def holding(strategy, value):
        return [name for name, held in vars(strategy).items() if held == value]

    sharded = trainer(strategy=ModelParallelStrategy(), devices=3).strategy
    private_api.shard_over_all_ranks(sharded)
    assert holding(sharded, 3) == holding(ModelParallelStrategy(data_parallel_size=3), 3) != []
    private_api.allow_unused_weights(strategy := DDPStrategy())
    unused = {"find_unused_parameters": True}
    assert holding(strategy, unused) == holding(DDPStrategy(**unused), unused) != []


def test_gloo_is_the_back_end_unless_one_was_chosen():
    strategies = DDPStrategy(), DDPStrategy(process_group_backend="mpi")
    for strategy in strategies:
        private_api.default_to_gloo(strategy)
    assert [strategy.process_group_backend for strategy in strategies] == ["gloo", "mpi"]


def test_a_batch_accumulates_unless_a_step_follows_it():
    class Noting(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            seen.append(private_api.is_accumulating(trainer))

    seen = []
    trainer(max_epochs=2, accumulate_grad_batches=2, callbacks=[Noting()]).fit(BoringModel())
    assert seen == [True, False, False] * 2  # An epoch's last batch ends a step, however short.


def test_only_plain_ddp_starts_its_ranks_as_commands():
    strategies = [StrategyRegistry.get(name) for name in ("ddp", "ddp_spawn", "ddp_fork")]
    assert list(map(private_api.starts_ranks_as_commands, strategies)) == [True, False, False]


def test_bf16_is_only_reported_of_a_cpu_with_avx512():
    assert private_api.cpu_has_bf16() in (False, torch.backends.cpu.get_cpu_capability().startswith(("AVX512", "AMX")))


def test_lerp_all_is_lerp_of_each():
    starts, ends = [torch.randn(3), torch.randn(2, 2)], [torch.randn(3), torch.randn(2, 2)]
    expected = [start.lerp(end, 0.3) for start, end in zip(starts, ends, strict=True)]
    private_api.lerp_all(starts, ends, 0.3)
    torch.testing.assert_close(starts, expected)


def test_the_norm_of_all_is_torchs_total_norm():
    tensors = [torch.randn(3), torch.randn(2, 2)]
    assert private_api.norm_of_all(tensors) == torch.nn.utils.get_total_norm(tensors)


def test_the_module_that_optimisers_import_exists():
    torch.optim.SGD([torch.zeros(1)]).zero_grad()
    assert private_api.IMPORTED_BY_OPTIMIZERS in sys.modules


def test_allocations_are_told_of_and_views_are_not():
    x, sizes = torch.ones(8, requires_grad=True), []
    with private_torch.OnAllocation(lambda storage: sizes.append(storage.nbytes())):
        doubled = (2 * x).view(2, 4)
    assert sizes == [doubled.nbytes]


def test_fused_attention_on_a_cpu_is_the_named_operator():
    x, calls = torch.ones(1, 1, 4, 8), {private_api.CPU_ATTENTION: lambda *_, **__: 7}
    with FlopCounterMode(display=False, custom_mapping=calls) as counter:
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert counter.get_total_flops() == 7


def test_no_other_file_reaches_into_lightning_or_torch():
    pattern = r"\b(torch|trainer|strategy|lightning)(\.\w+)*\._[a-z]|\b(fit|epoch)_loop\b"
    files = [file for file in (ROOT / "src").rglob("*.py") if re.search(pattern, file.read_text(encoding="utf-8"))]
    assert {file.name for file in files} == {"private_api.py", "private_torch.py"}


def test_a_cpu_that_is_out_of_memory_is_told_from_another_error():
    with pytest.raises(RuntimeError) as refused:
        torch.empty(2**50)
    assert private_api.is_out_of_memory(refused.value)
    assert not private_api.is_out_of_memory(RuntimeError("a fault"))
