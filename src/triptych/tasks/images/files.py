"""Opens an image, and says in plain words why one cannot be read."""

import importlib
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from triptych.data.files.kinds import IMAGE_SUFFIXES
from triptych.errors import InputError

MAX_PIXELS = 250_000_000
# The formats are listed so that Pillow never tries one that starts another program, as EPS does.
_FORMATS = ["PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF"]

# Pillow warns above this value and refuses above twice it, before decoding anything.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2

ImageSource = str | os.PathLike[str] | bytes | Image.Image


class NamedImage(NamedTuple):
    """An image, and what to call it if it cannot be read."""

    name: str
    source: ImageSource


@cache
def _load_decoders() -> None:
    Image.init()
    with suppress(ImportError):
        importlib.import_module("pillow_heif").register_heif_opener()


def _is_heic(source: Any) -> bool:
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        return file.read(12)[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1")


@contextmanager
def opened(source: ImageSource) -> Iterator[Image.Image]:
    _load_decoders()
    formats = [name for name in _FORMATS if name in Image.OPEN]  # Pillow has AVIF from version 11.2.
    try:
        with warnings.catch_warnings(action="ignore"):
            if isinstance(source, Image.Image):
                yield source
            else:
                with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats) as image:
                    yield image
    except Image.DecompressionBombError as error:
        raise InputError(f"the image is past the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        if "HEIF" not in formats and _is_heic(source):
            raise InputError("HEIC needs the heic extra: in Triptych's folder, run pip install -e '.[heic]'") from error
        raise InputError(f"it is not an image in a format that can be read ({', '.join(formats)})") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"the image cannot be read ({getattr(error, 'strerror', None) or error})") from error


def is_image_file(file: Path) -> bool:
    return file.suffix.lower() in IMAGE_SUFFIXES
