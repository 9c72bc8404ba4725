from dataclasses import replace

import pytest
import torch

from tests.support.tasks import task_from
from triptych._support.places import PRESETS
from triptych.training.optimizer import build_optimizer


def encoder_block(width):
    """With a feed-forward layer of four times the width, biases and two norms."""
    return 12 * width**2 + 13 * width


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "name", "flags", "in_blocks"),
    [
        ("wmt14-base", "translation", ["--data.subset=null", "--data.batch_tokens=20"], 44_138_496),
        ("documents-base", "documents", ["--data.batch_size=2"], 4 * encoder_block(512)),
        ("imagenet-vit-b16", "images", ["--data.batch_size=2"], 12 * encoder_block(768)),
    ],
)
def test_a_large_shape_has_its_published_size_and_takes_a_step(configs, preset, name, flags, in_blocks):
    path = task_from(configs[name]).data.options.path
    task = task_from(PRESETS / f"{preset}.yaml", "--data.path", path, "--data.num_workers=0", *flags)
    assert sum(weight.numel() for key, weight in task.network.named_parameters() if ".blocks." in key) == in_blocks
    optimizer = build_optimizer(task.network, replace(task.config.optimizer, lr=1e-6), fused=True)
    batch = next(iter(task.data.train_dataloader()))
    (before := task.summed_loss(batch)).backward()
    optimizer.step()
    with torch.no_grad():
        assert task.summed_loss(batch) < before
