import pytest
import torch
import torch.nn.functional as F
from lightning import Trainer
from sklearn.datasets import load_sample_images
from torch.testing import assert_close

import triptych as api
from tests.support.commands import triptych
from tests.support.tasks import task_from
from triptych.tasks.images.model import Whitening


def test_whitened_patches_are_uncorrelated_and_have_unit_variance_above_the_noise():
    images = torch.tensor(load_sample_images().images[0]).permute(2, 0, 1)[None] / 64 - 2
    (layer := Whitening(3)).fit(images)
    padded = F.pad(images, (0, 1, 0, 1), mode="replicate")
    whitened = F.conv2d(padded, layer.filters)
    variances = torch.linalg.svdvals(F.unfold(padded, 2)[0].double()).flip(0) ** 2 / images[0, 0].numel()
    moments = whitened[0].flatten(1).double() @ whitened[0].flatten(1).double().T / images[0, 0].numel()
    assert_close(moments, torch.diag(variances / (variances + 5e-4)), atol=1e-3, rtol=0)
    positive, negative = layer(images).chunk(2, dim=1)
    assert_close(positive - negative, whitened, atol=1e-3, rtol=1e-4)  # GELU(x) - GELU(-x) is x.


@pytest.mark.parametrize(("config", "section"), [("images", "model"), ("joint", "model.images")])
def test_a_run_fits_the_filters_and_stores_them(configs, tmp_path, config, section):
    flags = f"--{section}.stem=convolutional", f"--{section}.stem_whitening=true", "--trainer.max_steps=1"
    triptych("train", "-c", configs[config], *flags, "--model.optimizer.average_decay=0.9", "--run_dir", tmp_path)
    model, data = api.load(tmp_path, "cpu", task="images"), task_from(configs[config]).data.parts[-1]
    pixels = (torch.tensor(example.input) for example in data.examples(data.corpus.splits["train"]))
    (expected := Whitening(3)).fit(map(model.description.image.normalise, pixels))
    assert_close(model.network.embedding.patches[0].filters, expected.filters)


def test_a_loader_of_the_users_is_refused_until_the_filters_are_fitted(configs):
    task = task_from(configs["images"], "--model.stem=convolutional", "--model.stem_whitening=true")
    trainer = Trainer(max_steps=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    with pytest.raises(api.InputError, match="give fit the DataModule"):
        trainer.fit(task, task.data.train_dataloader())
