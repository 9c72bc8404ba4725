import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from triptych import InputError
from triptych.tasks.images.pixels import fitting_range, load_pixels


def saved(image, format="png", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def test_exif_rotation_is_applied():
    upright = np.random.default_rng(0).integers(0, 255, (8, 8, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = saved(Image.fromarray(np.rot90(upright)), exif=exif)
    assert np.array_equal(load_pixels(sideways, 8, 3), upright.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (saved(Image.fromarray(np.full((5, 9), 128 * 257, np.uint16))), (128, 128, 128)),
        (saved(Image.fromarray(np.full((5, 9), 0.2, np.float32)), "tiff"), (51, 51, 51)),
        (saved(Image.new("RGBA", (5, 9), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("LA", (5, 9), (0, 0))), (255, 255, 255)),
        (saved(Image.new("P", (5, 9), 0), transparency=0), (255, 255, 255)),
        (saved(Image.new("RGB", (5, 9), (255, 0, 0)).convert("P"), "gif"), (255, 0, 0)),
        (saved(Image.new("CMYK", (5, 9), (0, 255, 255, 0)), "tiff"), (255, 0, 0)),
        (saved(Image.new("1", (5, 9), 1), "bmp"), (255, 255, 255)),
        (saved(Image.new("RGB", (500, 900), (0, 0, 254)), "jpeg"), (0, 0, 254)),
    ],
    ids=["16-bit", "float", "RGBA", "LA", "transparent palette", "palette", "CMYK", "1-bit", "large JPEG"],
)
def test_every_colour_mode_keeps_its_look(content, colour):
    assert np.array_equal(load_pixels(content, 4, 3), np.broadcast_to(np.reshape(colour, (3, 1, 1)), (3, 4, 4)))


def test_too_many_pixels_are_refused_from_the_header():
    png = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + png[24:29]
    with pytest.raises(InputError, match="limit of 250,000,000 pixels"):
        load_pixels(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:], 4, 3)


@pytest.mark.parametrize("content", [b"", b"text", saved(Image.effect_noise((64, 64), 50))[:300]], ids=len)
def test_an_unreadable_image_is_refused(content):
    with pytest.raises(InputError, match="image"):
        load_pixels(content, 4, 3)


def test_a_bad_image_is_refused_by_a_pillow_without_avif(monkeypatch):
    Image.init()
    monkeypatch.delitem(Image.OPEN, "AVIF", raising=False)
    with pytest.raises(InputError, match=r"not an image .*PPM, HEIF\)"):
        load_pixels(b"text", 4, 3)


@pytest.mark.parametrize(
    ("mode", "orientation"),
    [("RGBA", 6), *(pytest.param(mode, 1, marks=pytest.mark.slow) for mode in ("RGBA", "LA", "P", "RGB"))],
)
def test_an_image_that_is_read_in_strips_gives_the_pixels_of_the_whole(mode, orientation):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (61, 47, 4), dtype=np.uint8))
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(noise.convert(mode).resize((2000, 2500), Image.NEAREST), exif=exif, compress_level=1)
    whole = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", whole.size, "white"), whole).convert("RGB").resize((8, 8))
    assert np.array_equal(load_pixels(content, 8, 3), np.asarray(expected).transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("extremes", "expected"),
    [
        ([(3, 700), (0, 1023)], (0, 1023)),
        ([(0, 0.9), (0, 1.02)], (0, 1.02)),
        ([(0.1, 0.9)], (0, 1)),
        ([(90, 60_000)], (0, 65_535)),
        ([(-1000, 3000)], (-1000, 3000)),
        ([(30_000, 30_400)], (30_000, 30_400)),
        ([(0, 0)], (0, 1)),
    ],
)
def test_a_sets_range_neither_clips_nor_wastes_grey_levels(extremes, expected):
    assert fitting_range(extremes) == expected


@pytest.mark.parametrize(("kind", "value", "grey"), [("uint16", 1028, 4), ("float32", 2, 2), ("float32", 514, 2)])
def test_a_model_without_a_range_scales_by_the_images_type(kind, value, grey):
    assert (
        load_pixels(saved(Image.fromarray(np.full((4, 4), value, kind)), "tiff"), 4, 1, "quick", None) == grey
    ).all()
