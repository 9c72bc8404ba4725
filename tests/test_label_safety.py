"""Nothing changes an example's label unless the user asks for it."""

import shutil

import pytest

import triptych as api
from tests.support import tiny
from tests.support.commands import refusal, triptych
from tests.support.stored import STORED
from triptych._support.places import PRESETS
from triptych.storage.config_files import flatten, read_config
from triptych.tasks.documents.data import DocumentData
from triptych.tasks.images.config import Augmentation

RECIPES = {"20newsgroups", "cifar10", "fashion-mnist", "finetune-cifar10", "imagenet-vit-b16"}
"""Each is for one named data set, whose labels are known to survive its augmentation."""


def test_only_recipes_for_a_named_data_set_augment():
    def augments(preset):
        names = ("augmentation", "token_dropout", "train_crop")
        return any(value and name in key for key, value in flatten(read_config(preset)).items() for name in names)

    assert {preset.stem for preset in PRESETS.glob("*.yaml") if augments(preset)} == RECIPES
    assert not DocumentData(DocumentData.options_type(path="any")).is_augmented
    assert {name: value for name, value in vars(Augmentation()).items() if value} == {"crop_scale": 1}


def test_averaging_flips_is_refused_for_a_model_that_never_saw_a_mirror_image(configs, trained, tmp_path):
    run, export, picture = tmp_path / "run", tmp_path / "export", tiny.picture("red")
    picture.save(tmp_path / "a.png")
    api.load(trained("images"))([picture], average_flips=True)  # It shares its prepared data with the next.
    flags = "--data.augmentation.flip=false", "--trainer.max_steps=1"
    triptych("train", "-c", configs["images"], "--run_dir", run, *flags)
    triptych("export", run, export)
    for model in (run, export):
        assert "this one was not" in refusal("predict", model, tmp_path / "a.png", "--average_flips")
    assert "this one was not" in refusal("evaluate", run, "--average_flips")
    for call in (model := api.load(export), model.embed):
        with pytest.raises(api.InputError, match="this one was not"):
            call([picture], average_flips=True)


@pytest.mark.slow
def test_the_image_preset_tells_a_shape_from_its_mirror_image(tmp_path):
    for seed in range(60):
        picture = tiny.picture("red", seed, size=(16, 16))
        picture.paste("black", (3, seed % 8, 5, seed % 8 + 8))
        picture.paste("black", (3, seed % 8, 13, seed % 8 + 2))
        for side, shown in (("left", picture), ("right", picture.transpose(0))):
            (tmp_path / "data" / side).mkdir(parents=True, exist_ok=True)
            shown.save(tmp_path / "data" / side / f"{seed}.png")
    settings = {"data.path": str(tmp_path / "data"), "wandb.mode": "disabled", "panels.examples": 0}
    assert api.train("vit.yaml", settings, run_dir=tmp_path / "run")["metrics"]["test/accuracy"] == 1


@pytest.mark.parametrize("run", ["format-1/images", "format-2/images", "format-2/joint"])
def test_an_earlier_runs_config_says_whether_it_saw_flips(run, tmp_path):
    run, pictures = shutil.copytree(STORED / run, tmp_path / "run"), [tiny.picture("red")]
    with pytest.raises(api.InputError, match="this one was not"):
        api.load(run, task="images")(pictures, average_flips=True)
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("flip: false", "flip: true"))
    (model := api.load(run, task="images")).save(tmp_path / "export")
    assert api.load(tmp_path / "export")(pictures, average_flips=True) == model(pictures, average_flips=True)
