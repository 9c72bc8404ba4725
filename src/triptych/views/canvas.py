"""What every figure shares: fonts, and becoming a file."""

import io
import logging
import re
import warnings
from functools import cache
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

DPI = 130
_WIDER_FONTS = re.compile(r"Noto Sans( CJK \w+| [A-Z][a-z]+)?|Microsoft YaHei|Nirmala UI|PingFang SC|Arial Unicode MS")
_MOST_FONTS = 40


class Picture(Figure):
    """A Figure that needs no pyplot, and shows in a notebook without it."""

    def _repr_png_(self) -> bytes:
        return as_bytes(self)


@cache
def plain_text() -> dict[str, Any]:
    """Text properties under which a `$` stays one, and other scripts take whichever installed font has them."""
    installed = sorted({font.name for font in font_manager.fontManager.ttflist if _WIDER_FONTS.fullmatch(font.name)})
    return {"parse_math": False, "fontfamily": ["DejaVu Sans", *installed[:_MOST_FONTS]]}


def as_bytes(figure: Figure, file_type: str = "png", *, dpi: int = DPI, trim: bool = True) -> bytes:
    """Trimming the margins draws the figure a second time."""
    file = io.BytesIO()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        figure.savefig(file, format=file_type, dpi=dpi, bbox_inches="tight" if trim else None)
    if any("missing from" in str(warning.message) for warning in caught):
        _warn_of_fonts()
    return file.getvalue()


@cache
def _warn_of_fonts() -> None:
    logger.warning(
        "A picture has characters that no installed font has. Install Noto Sans for that script, and delete "
        f"{matplotlib.get_cachedir()} so that matplotlib finds it. An HTML page uses the browser's fonts."
    )


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
