"""The part of a page that a benchmark writes."""

import re
from pathlib import Path


def rewritten(page: Path, writer: str, text: str) -> str:
    """Gives the page with `text` between the markers that name `writer`, which is a benchmark's `__file__`."""
    between = rf"(?s)(?<=<!-- written by benchmarks/{re.escape(Path(writer).name)} -->\n).*?(?=<!-- end -->)"
    return re.sub(between, lambda _: text, page.read_text(encoding="utf-8"))
