"""From any picture to the pixels that a model takes."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from triptych.errors import InputError

MAX_PIXELS = 250_000_000
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# Named so that Pillow never tries a format that starts another program, as EPS does.
_FORMATS = ["PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF"]
_GREY_MODES = frozenset({"1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F"})

# Pillow warns above this value and refuses above twice it, before decoding anything.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2

ImageSource = str | os.PathLike[str] | bytes | Image.Image
Resize = Literal["quick", "bilinear", "bicubic"]
"""quick is bicubic, from a large JPEG decoded at a fraction of its size. The others are a pretrained model's."""


class NamedImage(NamedTuple):
    """An image, and what to call it if it cannot be read."""

    name: str
    source: ImageSource


@dataclass(frozen=True)
class ImageFormat:
    """The square that every image is resized to, and each channel's mean and deviation on a scale of 0 to 1."""

    size: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    resize: Resize = "quick"

    @property
    def channels(self) -> int:
        return len(self.mean)

    def normalise(self, pixels: Tensor) -> Tensor:
        """uint8 (batch, channels, size, size) → the floats that the model takes."""
        x = pixels.float() / 255
        return (x - x.new_tensor(self.mean)[:, None, None]) / x.new_tensor(self.deviation)[:, None, None]


def measure(source: ImageSource) -> tuple[int, int, int]:
    """Width, height and channels (1 or 3), from the header alone."""
    with _opened(source) as image:
        return *image.size, 1 if image.mode in _GREY_MODES else 3


def load_pixels(source: ImageSource, size: int, channels: int, resize: Resize = "quick") -> np.ndarray:
    """uint8 (channels, size, size): upright, transparency on white, and resized whole, so that nothing is cut off."""
    with _opened(source) as image:
        if image is not source and resize == "quick":
            image.draft(None, (4 * size, 4 * size))
        image = _eight_bit(ImageOps.exif_transpose(image))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        resampling = Image.Resampling.BILINEAR if resize == "bilinear" else Image.Resampling.BICUBIC
        image = image.convert("L" if channels == 1 else "RGB").resize((size, size), resampling)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()


def to_image(pixels: np.ndarray) -> Image.Image:
    """uint8 (channels, height, width) → a picture."""
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scales 16-bit and floating-point images, which `convert` would clip to white or black."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    # The 32-bit modes state no range, so the smallest usual one that holds the values is taken.
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    top = next((limit for limit in ranges if values.max() <= limit), values.max())
    return Image.fromarray((values.clip(0) * (255 / top)).round().astype(np.uint8))


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"):
            if isinstance(source, Image.Image):
                yield source
            else:
                with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS) as image:
                    yield image
    except Image.DecompressionBombError as error:
        raise InputError(f"the image is past the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"it is not an image in a format that can be read ({', '.join(_FORMATS)})") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"the image cannot be read ({getattr(error, 'strerror', None) or error})") from error
