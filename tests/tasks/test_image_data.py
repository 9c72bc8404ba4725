import io
import os
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from tests.support import tiny
from tests.support.reading import images
from triptych import InputError
from triptych.tasks.images.augmentation import augment
from triptych.tasks.images.config import Augmentation
from triptych.tasks.images.pixels import ImageFormat

UNCHANGED = ImageFormat(8, (0.0,) * 3, (1 / 255,) * 3)


def labels_match_colours(data):
    examples = [example for rows in data.corpus.splits.values() for example in data.examples(rows)]
    assert [e.target for e in examples] == [[["red", "green", "blue"][e.input.mean((1, 2)).argmax()]] for e in examples]
    return len(examples)


def test_class_folders_of_mixed_images_among_litter(tmp_path):
    tiny.write_images(tmp_path, 6)
    tiny.picture("red", size=(40, 25)).save(tmp_path / "red" / "wide.JPG")
    tiny.picture("blue").convert("P").save(tmp_path / "blue" / "palette.gif")
    tiny.write_images(tmp_path / ".ipynb_checkpoints", 1)
    (tmp_path / "red" / "._0.png").write_bytes(b"litter")
    (tmp_path / "red" / "Thumbs.db").write_bytes(b"litter")
    data = images(tmp_path)
    assert labels_match_colours(data) == 20
    assert (data.summary["labels"], data.summary["image_size"], data.summary["channels"]) == (list(tiny.COLOURS), 8, 3)


def test_a_split_that_lacks_a_class_renumbers_nothing(tmp_path):
    tiny.write_images(tmp_path / "train", 6)
    tiny.write_images(tmp_path / "val", 2, first_seed=10, colours=["red"])
    data = images(tmp_path)
    targets = data.description.classes.targets(data.corpus.take("target", data.corpus.splits["validation"]))
    assert targets.tolist() == [[False, False, True]] * 2


def test_a_class_may_be_called_train(tmp_path):
    (tiny.write_images(tmp_path, 6) / "red").rename(tmp_path / "train")
    assert images(tmp_path).summary["labels"] == ["blue", "green", "train"]


def test_a_table_of_paths_notices_a_changed_image(tmp_path):
    files = sorted(tiny.write_images(tmp_path / "photos", 6).glob("*/*"))
    rows = [(str(file.relative_to(tmp_path)).replace("/", "\\"), file.parent.name) for file in files]
    path = tiny.write_table(tmp_path / "labels.csv", rows, ["File name", "Class"])
    before = images(path)
    assert labels_match_colours(before) == 18
    assert images(tmp_path).summary["fingerprint"] == before.summary["fingerprint"]
    tiny.picture("blue", 99).save(files[0])
    assert images(path).summary["fingerprint"] != before.summary["fingerprint"]


def test_parquet_in_the_hubs_layout(tmp_path):
    def cell(colour, seed):
        tiny.picture(colour, seed).save(file := io.BytesIO(), "png")
        return {"img": {"bytes": file.getvalue(), "path": None}, "label": colour}

    (tmp_path / "data").mkdir()
    for shard in range(2):
        table = pa.Table.from_pylist([cell(colour, 4 * shard + i) for colour in tiny.COLOURS for i in range(4)])
        pq.write_table(table, tmp_path / "data" / f"train-0000{shard}-of-00002.parquet")
    assert labels_match_colours(images(tmp_path)) == 24


@pytest.mark.parametrize("kind", ["paths", "bytes"])
def test_a_test_table_without_labels_is_set_aside(tmp_path, kind):
    files = sorted(tiny.write_images(tmp_path / "photos", 6).glob("*/*"))
    cells = [str(file) if kind == "paths" else {"bytes": file.read_bytes(), "path": None} for file in files]
    (folder := tmp_path / "tables").mkdir()
    pq.write_table(pa.table({"image": cells, "label": [file.parent.name for file in files]}), folder / "train.parquet")
    pq.write_table(pa.table({"image": cells[:2]}), folder / "test.parquet")
    summary = images(folder).summary
    assert sum(summary["splits"].values()) == len(files)
    assert "no labels in test.parquet" in summary["layout"]


def test_a_torchvision_set_by_name():
    raw = Path(os.environ["TRIPTYCH_CACHE"], "torchvision", "FashionMNIST", "raw")
    raw.mkdir(parents=True)
    for prefix, count in {"train": 40, "t10k": 10}.items():
        pixels = np.random.default_rng(count).bytes(count * 28 * 28)
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, count, 28, 28) + pixels)
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, count) + bytes([1, 8] * (count // 2))
        )
    summary = images("torchvision:FashionMNIST").summary
    assert (summary["labels"], summary["channels"]) == (["Bag", "Trouser"], 1)
    assert summary["splits"] == images("fashion-mnist").summary["splits"] == {"train": 36, "validation": 4, "test": 10}


def test_an_unreadable_image_is_named_or_counted(tmp_path):
    (tiny.write_images(tmp_path, 6) / "red" / "broken.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"broken\.png: it is not an image"):
        images(tmp_path).prepare_data()
    data = images(tmp_path, skip_bad=True)
    assert (data.summary["skipped"], labels_match_colours(data)) == (1, 18)


@pytest.mark.parametrize(
    "option", [{"flip": True}, {"crop_padding": 2}, {"crop_scale": 0.3}, {"randaugment": 15}, {"erasing": 0.5}], ids=str
)
def test_each_image_gets_its_own_draw(option):
    pixels = torch.randint(1, 255, (1, 3, 8, 8), dtype=torch.uint8).expand(32, -1, -1, -1)
    changed, _ = augment(pixels, torch.zeros(32, 2), UNCHANGED, Augmentation(**option))
    assert changed.shape == pixels.shape
    assert len(changed.unique(dim=0)) > 1


def test_with_alternate_flips_any_two_epochs_show_both_sides_of_each_image(tmp_path):
    for number, pixels in enumerate(np.random.default_rng(0).integers(255, size=(40, 8, 8, 3), dtype=np.uint8)):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "ab"[number % 2] / f"{number}.png")
    data, unflipped = (
        images(tmp_path, batch_size=7, augmentation=Augmentation(flip=flip, alternate_flips=True))
        for flip in (True, False)
    )
    plain = images(tmp_path)

    def mirrored(data):
        found = {}
        for batch in data.train_dataloader():
            for row, image in zip(batch["rows"], batch["inputs"], strict=True):
                (original,) = plain.collate(np.array([row]))["inputs"]
                found[row] = image.equal(original.flip(-1))
                assert found[row] != image.equal(original)
        return found

    first, second, third = mirrored(data), mirrored(data), mirrored(data)
    assert first == third == {row: not side for row, side in second.items()}
    assert set(first.values()) == {True, False}
    assert not any(mirrored(unflipped).values())


def test_a_padded_crop_is_a_shift():
    pixels = torch.randint(1, 255, (16, 3, 8, 8), dtype=torch.uint8)
    shifted, _ = augment(pixels, torch.zeros(16, 2), UNCHANGED, Augmentation(crop_padding=1))
    for padded, result in zip(torch.nn.functional.pad(pixels, [1] * 4), shifted.round(), strict=True):
        assert any(result.eq(padded[:, y : y + 8, x : x + 8]).all() for y in range(3) for x in range(3))


@pytest.mark.parametrize("option", ["mixup", "cutmix"])
def test_mixed_targets_are_the_shares_of_the_pixels(option):
    pixels = torch.tensor([0, 100], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 3, 8, 8)
    mixed, targets = augment(pixels, torch.eye(2), UNCHANGED, Augmentation(**{option: 5.0}))
    assert 0 < targets[0, 1] < 1
    torch.testing.assert_close(mixed.mean((1, 2, 3)) / 100, targets[:, 1])
