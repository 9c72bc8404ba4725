"""The centre crop of evaluation, and random crops from images that have kept their shape."""

import io
import pickle
import shutil

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from torchvision.transforms import v2

from tests.support import tiny
from tests.support.commands import refusal, results, triptych
from tests.support.reading import images
from triptych import load
from triptych.tasks.images import pixels
from triptych.tasks.images.config import Augmentation

BICUBIC = v2.InterpolationMode.BICUBIC


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    for colour in tiny.COLOURS:
        (folder / colour).mkdir()
        for seed in range(6):
            tiny.picture(colour, seed, (45, 30)).save(folder / colour / f"{seed}.{'png' if seed % 2 else 'jpg'}")
    return folder


@pytest.mark.parametrize("shape", [(500, 375), (333, 500), (256, 256), (40, 91), (2500, 1800), (1700, 2600)], ids=str)
def test_the_center_crop_is_torchvisions(shape):
    """The last two are large enough to be resized in strips."""
    # Pillow rounds and clips between its two passes, and from version 13 chooses their order. This is never clipped.
    image = noise(*(min(side, 500) for side in shape)).point(lambda value: 64 + value // 2).resize(shape, Image.NEAREST)
    expected = v2.Compose([v2.Resize(256, BICUBIC), v2.CenterCrop(224), v2.PILToTensor()])(image).numpy()
    difference = np.abs(pixels.load_pixels(image, 224, 3, center_crop=0.875).astype(int) - expected)
    assert difference.max() <= 2


@pytest.mark.parametrize("share", [None, 0.875, 0.9, 0.95, 0.96])
def test_the_center_crop_takes_off_exactly_a_squares_margin(share):
    square = pixels.to_pixels(noise(224, 224))
    framed = pixels.to_image(pixels.with_margin(square, share))
    assert np.array_equal(pixels.load_pixels(framed, 224, 3, center_crop=share), square)


@pytest.mark.parametrize("from_originals", [True, False])
def test_a_random_crop_is_torchvisions_of_the_file_or_of_its_square(wide, from_originals):
    data = images(wide, image_size=8, crop_originals=from_originals, augmentation=Augmentation(crop_scale=0.1))
    rows = data.corpus.splits["train"]
    files = [Image.open(place).convert("RGB") for place in data.corpus.take("place", rows)]
    if from_originals:
        steps = [v2.RandomResizedCrop(8, (0.1, 1), interpolation=BICUBIC), v2.PILToTensor()]
    else:
        steps = [v2.Resize((8, 8), BICUBIC), v2.PILToTensor(), v2.RandomResizedCrop(8, (0.1, 1))]
    torch.manual_seed(1)
    expected = data.description.image.normalise(torch.stack(list(map(v2.Compose(steps), files))))
    for served in (data, pickle.loads(pickle.dumps(data))):
        torch.manual_seed(1)
        assert torch.equal(served.collate(rows)["inputs"], expected)


def test_an_original_is_upright_opaque_and_reduced_only_if_it_is_large():
    def kept(content):
        return pixels.open_original(pixels.keep_original(content, 8, 3, None), 3)

    exif, image = Image.Exif(), noise(30, 20)
    exif[0x0112] = 6
    assert np.array_equal(kept(saved(image, "png", exif=exif)), image.transpose(Image.Transpose.ROTATE_270))
    assert kept(saved(Image.new("RGBA", (9, 5)), "png")).getcolors() == [(45, (255, 255, 255))]
    assert np.array_equal(kept(saved(noise(90, 60), "bmp")), noise(90, 60).resize((48, 32)))
    assert kept(saved(noise(600, 900), "jpeg")).size == (32, 48)


def test_a_run_and_what_is_tuned_from_it_crop_new_images_as_they_did_their_own(configs, wide, tmp_path):
    command = ("train", "-c", configs["images"], "--data.path", wide, "--trainer.max_steps=1", "--run_dir")
    triptych(*command, tmp_path / "run", "--data.image_size=8", "--data.center_crop=0.5")
    triptych(*command, tmp_path / "tuned", "--model.pretrained", tmp_path / "run")
    data = images(wide, image_size=8, center_crop=0.5)
    example = next(data.examples(data.corpus.splits["test"]))
    assert np.array_equal(example.input, pixels.load_pixels(example.place, 8, 3, center_crop=0.5))
    for name in ("run", "tuned"):
        model = load(tmp_path / name, "cpu")
        assert results(tmp_path / name)["data"]["fingerprint"] == data.summary["fingerprint"]
        assert model([example.place]) == model([example.place], skip_bad=True) == model([example.input])
    tested = [example.input.tobytes() for example in data.examples(data.corpus.splits["test"])]
    kept = [pixels.load_pixels(file, 8, 3, center_crop=0.5) for file in (tmp_path / "run").glob("examples/*.png")]
    assert kept
    assert all(square.tobytes() in tested for square in kept)


def test_a_run_from_before_originals_were_kept_goes_on_cropping_its_squares(configs, wide, tmp_path):
    command = ("train", "-c", configs["images"], "--data.path", wide, "--data.augmentation.crop_scale=0.3")
    command += ("--data.image_size=8", "--trainer.max_steps=1", "--run_dir", run := tmp_path / "run")
    triptych(*command, "--data.crop_originals=false")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("  crop_originals: false\n", ""))
    assert "crop_originals" not in config.read_text()
    assert "as the run did, with --data.crop_originals false, or" in refusal(*command)
    assert "already finished" in triptych(*command, "--data.crop_originals", "false").err
    copy = shutil.copytree(run, tmp_path / "copy")
    triptych("train", "--resume", copy, "--trainer.max_steps=2")
    assert yaml.safe_load((copy / "config.yaml").read_bytes())["data"]["crop_originals"] is False
