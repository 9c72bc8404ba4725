"""From any picture to the pixels that a model takes."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from triptych.tasks.images.files import ImageSource, opened

if TYPE_CHECKING:  # The processes that decode images start faster without torch.
    from torch import Tensor
_GREY_MODES = frozenset({"1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F"})
_PIXELS_AT_ONCE, _LONGEST_ASPECT = 1 << 22, 100
_START_OF_SCAN = b"\xff\xda"
_ORIGINAL_SIDES = 4
"""A kept original's shorter side is at most this many times the model's, so small crops are rarely enlarged."""
Resize = Literal["quick", "bilinear", "bicubic", "bilinear_then_crop", "bicubic_then_crop"]
"""quick is bicubic, from a large JPEG decoded at a fraction of its size. The others are a pretrained model's, and the
last two take a centre crop in the two steps, and with the rounding, of transformers."""
ValueRange = tuple[float, float]
"""These two values of a 16-bit, 32-bit or floating-point image become black and white."""
Box = tuple[float, float, float, float]
"""A box gives its left, top, right and bottom edge, in pixels."""


@dataclass(frozen=True)
class ImageFormat:
    """The square that every image is resized to, and each channel's mean and deviation on a scale of 0 to 1."""

    size: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    resize: Resize = "quick"
    value_range: ValueRange | None = None
    """It is None if the model was trained without one. An image of over 8 bits then gets its type's usual range."""
    center_crop: float | None = None
    """The square is cut from this share of an image's shorter side. None squashes the whole image into it."""

    @property
    def channels(self) -> int:
        return len(self.mean)

    def normalise(self, pixels: "Tensor") -> "Tensor":
        """Converts uint8 (batch, channels, size, size) pixels to the floats that the model takes."""
        x = pixels.float() / 255
        return (x - x.new_tensor(self.mean)[:, None, None]) / x.new_tensor(self.deviation)[:, None, None]


class Measures(NamedTuple):
    width: int
    height: int
    channels: int
    extremes: ValueRange | None
    """These are the lowest and highest value, if the image has more than 8 bits."""


def measure(source: ImageSource) -> Measures:
    """Measures an image's size, channels and extreme values. For an 8-bit image it reads only the header."""
    with opened(source) as image:
        return Measures(*image.size, 1 if image.mode in _GREY_MODES else 3, _extremes(image))


def fitting_range(extremes: Sequence[ValueRange]) -> ValueRange:
    """Chooses one range of values for a set of images, so that a brighter image stays brighter.

    It starts at 0 and ends at 1, 255 or 65,535, unless that would clip values or waste half of the grey levels.
    """
    low, high = min(low for low, _ in extremes), max(high for _, high in extremes)
    top = next((limit for limit in (1, 255, 65535) if high <= limit), high)
    top = top if high > top / 2 or low == high else high
    return low if low < 0 or top / 2 < low < high else 0, top


def load_pixels(
    source: ImageSource,
    size: int,
    channels: int,
    resize: Resize = "quick",
    value_range: ValueRange | Literal["own"] | None = "own",
    center_crop: float | None = None,
) -> np.ndarray:
    """Loads uint8 (channels, size, size) pixels: upright, on white, and resized whole or cut by `center_crop`.

    `value_range` is a model's, as in ImageFormat. Without a model, an image gets the range that fits it alone.
    """
    shorter = int(size / (center_crop or 1))
    with opened(source) as image:
        image = _upright(image, source, 4 * shorter if resize == "quick" else None)
        # A very long image would become huge before it is cropped.
        if center_crop and resize.endswith("_then_crop") and max(image.size) <= _LONGEST_ASPECT * min(image.size):
            width, height = (int(round(size / center_crop) * side / min(image.size)) for side in image.size)
            whole = _resized(image, (width, height), (0, 0, *image.size), channels, resize, value_range)
            left, top = (width - size) // 2, (height - size) // 2
            return to_pixels(whole.crop((left, top, left + size, top + size)))
        box = _center_box(image, size, shorter) if center_crop else (0, 0, *image.size)
        return to_pixels(_resized(image, (size, size), box, channels, resize, value_range))


def keep_original(source: ImageSource, size: int, channels: int, value_range: ValueRange | None) -> bytes:
    """Gives a JPEG or PNG file to crop from at random. It is upright, keeps its shape, and is reduced if very large."""
    side = _ORIGINAL_SIDES * size
    with opened(source) as image:
        kind = None if image is source else image.format
        is_plain = image.mode in ("RGB", "L") and not image.has_transparency_data and min(image.size) <= side
        if kind in ("JPEG", "PNG") and is_plain and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return source if isinstance(source, bytes) else Path(source).read_bytes()  # type: ignore[arg-type]
        image = _upright(image, source, side)
        scale = min(1, side / min(image.size))
        shape = round(image.width * scale), round(image.height * scale)
        image = _resized(image, shape, (0, 0, *image.size), channels, "bicubic", value_range)
        image.info.clear()
        if kind in ("JPEG", "MPO", "HEIF"):  # A photo would take several times as long to load from a PNG.
            image.save(file := io.BytesIO(), "jpeg", quality=95, subsampling=0)
        else:
            image.save(file := io.BytesIO(), "png", compress_level=1)
    return file.getvalue()


def content_digest(source: ImageSource) -> int:
    """Hashes a picture, so that neither its tags, its file's compression nor any setting changes the result."""
    with opened(source) as image:
        digest = hashlib.sha256(repr(image.size).encode())
        if image.format == "JPEG" and image is not source:  # Hashing the last scan spares decoding it.
            content = source if isinstance(source, bytes) else Path(source).read_bytes()  # type: ignore[arg-type]
            digest.update(content[content.rfind(_START_OF_SCAN) :])
        else:
            for strip in _strips(image):
                digest.update((strip.convert("RGBA") if strip.palette else strip).tobytes())
    return int.from_bytes(digest.digest()[:8])


def open_original(content: bytes, channels: int) -> Image.Image:
    with opened(content) as image:
        return image.convert("L" if channels == 1 else "RGB")


def _upright(image: Image.Image, source: ImageSource, enough: int | None) -> Image.Image:
    """Turns an image upright, but never changes a caller's own. A JPEG is decoded smaller, down to `enough` a side."""
    if image is source:
        return ImageOps.exif_transpose(image)
    if enough:
        image.draft(None, (enough, enough))
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _center_box(image: Image.Image, size: int, shorter: int) -> Box:
    """Gives the box that torchvision's Resize(shorter) and CenterCrop(size) keep, with their rounding."""
    edges = []
    for length in image.size:
        resized = int(shorter * length / min(image.size))
        start = round((resized - size) / 2)
        edges.append((start * length / resized, (start + size) * length / resized))
    (left, right), (top, bottom) = edges
    return left, top, right, bottom


def _resized(
    image: Image.Image,
    shape: tuple[int, int],
    box: Box,
    channels: int,
    resize: Resize,
    value_range: ValueRange | Literal["own"] | None,
) -> Image.Image:
    """Resizes the `box` of an image to an opaque 8-bit image of this width and height."""
    if not isinstance(value_range, tuple):
        extremes = _extremes(image)
        value_range = extremes and (fitting_range([extremes]) if value_range else _usual_range(image, extremes[1]))
    mode = "L" if channels == 1 else "RGB"
    resampling = Image.Resampling.BILINEAR if resize.startswith("bilinear") else Image.Resampling.BICUBIC
    strips = (_opaque(_eight_bit(strip, value_range)).convert(mode) for strip in _strips(image))
    if image.width * image.height <= _PIXELS_AT_ONCE:
        return next(strips).resize(shape, resampling, box)
    # Pillow resizes one direction at a time, so narrowing strip by strip does the same without full-size copies.
    width, (left, top, right, bottom) = shape[0], box
    narrow = (strip.resize((width, strip.height), resampling, (left, 0, right, strip.height)) for strip in strips)
    image = Image.fromarray(np.concatenate(list(map(np.asarray, narrow))))
    return image.resize(shape, resampling, (0, top, width, bottom))


def with_margin(pixels: np.ndarray, center_crop: float | None) -> np.ndarray:
    """Pads a square with white, in place of what the centre crop cuts off."""
    margin = int(pixels.shape[-1] / (center_crop or 1)) - pixels.shape[-1]
    sides = round(margin / 2), margin - round(margin / 2)
    return np.pad(pixels, [(0, 0), sides, sides], constant_values=255)


def to_pixels(image: Image.Image) -> np.ndarray:
    """Converts a PIL image to uint8 (channels, height, width)."""
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()


def to_image(pixels: np.ndarray) -> Image.Image:
    """Converts uint8 (channels, height, width) to a PIL image."""
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def _strips(image: Image.Image) -> Iterator[Image.Image]:
    rows = max(1, _PIXELS_AT_ONCE // max(1, image.width))
    if image.height <= rows:
        yield image
        return
    for top in range(0, image.height, rows):
        yield image.crop((0, top, image.width, min(top + rows, image.height)))


def _has_over_8_bits(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _extremes(image: Image.Image) -> ValueRange | None:
    if not _has_over_8_bits(image):
        return None
    finite = (values[np.isfinite(values)] for values in map(np.asarray, _strips(image)))
    ends = [float(end) for values in finite if values.size for end in (values.min(), values.max())]
    return min(ends, default=0), max(ends, default=0)


def _usual_range(image: Image.Image, highest: float) -> ValueRange:
    # The 32-bit modes state no range, so the smallest usual one that holds the values is taken.
    limits = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    return 0, next((limit for limit in limits if highest <= limit), highest)


def _eight_bit(image: Image.Image, value_range: ValueRange | None) -> Image.Image:
    """Scales 16-bit and floating-point images, which `convert` would clip to white or black."""
    if value_range is None or not _has_over_8_bits(image):
        return image
    low, high = value_range
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), nan=low).clip(low, high)
    return Image.fromarray(((values - low) * (255 / (high - low))).round().astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
