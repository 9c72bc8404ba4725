import copy

import pytest
import torch

from tests.support import tiny
from tests.support.commands import checkpoint, logged, results, triptych
from triptych import load
from triptych.core import CoreConfig
from triptych.core.kernels.fused import plain_forms
from triptych.tasks.images.config import VisionTransformerConfig
from triptych.tasks.images.model import ConvolutionalStem, VisionTransformer
from triptych.training.muon import Muon
from triptych.training.optimizer import build_optimizer, learning_rate, update_average
from triptych.training.task_config import OptimizerConfig


def test_only_weight_matrices_decay():
    model = tiny.scrambled(VisionTransformer(VisionTransformerConfig(), tiny.IMAGES))
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    build_optimizer(model, OptimizerConfig(lr=0.1)).step()
    decayed = {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}
    layers = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear | torch.nn.Conv2d))
    assert decayed == {f"{name}.weight" for name in layers}


def test_cosine_matches_torch_after_warm_up():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=2.0)
    scheduler, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 36), [0.5, 1.0, 1.5, 2.0]
    for _ in range(36):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert [learning_rate(OptimizerConfig(lr=2.0, warmup=0.1), step, 40) for step in range(40)] == pytest.approx(
        expected
    )


def test_inverse_square_root_is_the_papers_schedule():
    config = OptimizerConfig(lr=(512 * 4000) ** -0.5, schedule="inverse_sqrt", warmup=4000)
    for step in (1, 100, 4000, 4001, 100_000):
        assert learning_rate(config, step - 1, 0) == pytest.approx(512**-0.5 * min(step**-0.5, step * 4000**-1.5))


def test_warm_up_stable_decay():
    config = OptimizerConfig(lr=1.0, schedule="wsd", warmup=2, decay=0.4)
    assert [learning_rate(config, step, 10) for step in range(10)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_pretrained_weights_learn_at_their_own_rate_whatever_muons_is():
    network = VisionTransformer(VisionTransformerConfig(core=CoreConfig(width=16, layers=1)), tiny.IMAGES)
    config = OptimizerConfig(name="muon", lr=3e-3, muon_lr=4e-4, pretrained_lr=5e-5)
    groups = build_optimizer(network, config, is_pretrained=True).param_groups
    rates = {weight: group["lr"] for group in groups for weight in group["params"]}
    for name, weight in network.named_parameters():
        assert rates[weight] == pytest.approx(3e-3 if name.startswith("head.") else 5e-5)


def test_muon_beside_adamw_matches_torchs_two_optimisers():
    config = OptimizerConfig(name="muon", lr=0.01, muon_lr=0.02)
    ours = tiny.scrambled(VisionTransformer(VisionTransformerConfig(core=CoreConfig(width=16, layers=2)), tiny.IMAGES))
    start, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
    matrices = [weight for weight in theirs.encoder.parameters() if weight.ndim == 2]
    decayed = [theirs.head.output.weight, theirs.embedding.patches.weight]
    rest = {"params": list(set(theirs.parameters()) - {*matrices, *decayed}), "weight_decay": 0}
    optimizers = [
        build_optimizer(ours, config),
        torch.optim.Muon(matrices, lr=0.02, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": decayed}, rest], lr=0.01, betas=config.betas, weight_decay=0.05),
    ]
    for _ in range(3):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for first, mine, other in zip(start.parameters(), ours.parameters(), theirs.parameters(), strict=True):
        # torch orthogonalises in bf16.
        assert (mine - other).norm() <= (0.05 if other in set(matrices) else 1e-5) * (other - first).norm()


def test_muon_takes_a_stems_inner_convolutions_as_matrices():
    stem = ConvolutionalStem(3, 16, patch=2, depth=1)
    first, *inner = (layer.weight for layer in stem.modules() if isinstance(layer, torch.nn.Conv2d))
    starts = [weight.detach().clone() for weight in (first, *inner)]
    matrices = [torch.nn.Parameter(weight.detach().flatten(1).clone()) for weight in inner]
    for weight in stem.parameters():
        weight.grad = torch.randn_like(weight)
    for matrix, weight in zip(matrices, inner, strict=True):
        matrix.grad = weight.grad.flatten(1).clone()
    build_optimizer(stem, OptimizerConfig(name="muon", lr=0.01, weight_decay=0)).step()
    torch.optim.Muon(matrices, lr=0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw").step()
    torch.testing.assert_close(first, starts[0] - 0.01 * first.grad.sign())  # AdamW's first step.
    for start, mine, other in zip(starts[1:], inner, matrices, strict=True):
        assert (mine.flatten(1) - other).norm() <= 0.05 * (other - start.flatten(1)).norm()


@pytest.mark.parametrize("size", [1, 1e-9, 0, torch.nan])
def test_muons_kernel_takes_the_steps_of_its_plain_form(size):
    starts = [torch.randn(shape) for shape in [(32, 32), (77, 32), (33, 100), (2, 32), (5, 1), (16, 4, 3, 3)]]
    ours, plain = ([torch.nn.Parameter(start.clone()) for start in starts] for _ in range(2))
    optimizers = [Muon([{"params": weights, "lr": 0.5, "weight_decay": 0.1}]) for weights in (ours, plain)]
    for _ in range(3):
        for mine, other in zip(ours, plain, strict=True):
            mine.grad = other.grad = size * torch.randn_like(mine)
        optimizers[0].step()
        with plain_forms():
            optimizers[1].step()
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=0, equal_nan=True)


def test_muon_orthogonalises_in_bf16_only_when_told_and_then_stays_near_fp32():
    gradient = torch.randn(300, 130)  # This is too large for the kernel.
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    updates = []
    for bf16 in (False, True):
        weight = torch.nn.Parameter(torch.zeros_like(gradient))
        weight.grad = gradient
        Muon([{"params": [weight], "lr": 5 / 300**0.5, "weight_decay": 0}], bf16=bf16).step()
        updates.append(-weight.detach())
        assert torch.cosine_similarity(updates[-1].flatten(), (left @ right).flatten(), 0) > 0.97
    assert 1e-3 < (updates[1] - updates[0]).norm() / updates[0].norm() < 0.05


def test_the_average_forgets_its_start_and_then_decays():
    average, network = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    update_average(average, network, 0.9, step=0)
    start = network.weight.clone()
    network.weight.data += 1
    update_average(average, network, 0.9, step=1000)
    torch.testing.assert_close(average.weight, start + 0.1)


def test_the_saved_model_is_the_best_checkpoints_average(configs, tmp_path):
    triptych("train", "-c", configs["images"], "--run_dir", tmp_path, "--model.optimizer.average_decay", 0.9)
    best = checkpoint(tmp_path, "best")["state_dict"]
    for name, weight in load(tmp_path, "cpu").network.state_dict().items():
        assert torch.equal(weight, best[f"average.{name}"])
    assert not torch.equal(best["average.head.output.weight"], best["network.head.output.weight"])


def test_accumulation_matches_a_larger_batch(configs, tmp_path):
    plain = ["-c", configs["images"], "--data.augmentation", "{flip: false, crop_padding: 0, mixup: 0, erasing: 0}"]
    plain += ["--model.core.dropout", 0]
    triptych("train", *plain, "--run_dir", tmp_path / "whole", "--data.batch_size", 48)
    triptych(
        "train",
        *plain,
        "--run_dir",
        tmp_path / "parts",
        "--data.batch_size",
        20,
        "--trainer.accumulate_grad_batches",
        3,
    )
    for whole, parts in zip(logged(tmp_path / "whole"), logged(tmp_path / "parts"), strict=True):
        assert parts == pytest.approx(whole, rel=1e-3)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_gradients_are_clipped(configs, tmp_path, algorithm):
    clip = ["--trainer.gradient_clip_val", 1e-3, "--trainer.gradient_clip_algorithm", algorithm]
    triptych("train", "-c", configs["documents"], "--run_dir", tmp_path, "--trainer.max_steps", 1, *clip)
    states = checkpoint(tmp_path)["optimizer_states"][0]["state"].values()
    gradient = torch.cat([state["exp_avg"].flatten() for state in states]) / (1 - 0.9)
    assert float(gradient.norm() if algorithm == "norm" else gradient.abs().max()) == pytest.approx(1e-3, rel=1e-3)
    assert logged(tmp_path)[0]["train/gradient_norm"] > 0.1


@pytest.mark.parametrize("task", tiny.TASKS)
def test_mixed_precision_follows_fp32(configs, tmp_path, task):
    for precision in ("32-true", "bf16-mixed"):
        flags = ["--trainer.precision", precision, "--trainer.max_steps", 3, "--model.core.dropout", 0]
        triptych("train", "-c", configs[task], "--run_dir", tmp_path / precision, *flags)
    exact, mixed = (results(tmp_path / name)["metrics"]["test/loss"] for name in ("32-true", "bf16-mixed"))
    assert mixed != exact
    assert mixed == pytest.approx(exact, rel=0.05)
