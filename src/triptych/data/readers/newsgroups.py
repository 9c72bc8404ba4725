"""20 Newsgroups, split by date and with its headers, as published scores use it."""

from collections.abc import Iterator

from triptych.data.cache import cache_root
from triptych.data.files.table import Row, Table
from triptych.data.sources import Source
from triptych.errors import InputError

NEWSGROUPS = "sklearn:20newsgroups"


def newsgroups_source() -> Source:
    return Source({split: [_table(split)] for split in ("train", "test")}, [NEWSGROUPS])


def _table(split: str) -> Table:
    from sklearn.datasets import fetch_20newsgroups

    try:
        posts = fetch_20newsgroups(data_home=cache_root() / "sklearn", subset=split, shuffle=False, n_retries=1)
    except OSError as error:
        raise InputError(f"20 Newsgroups cannot be downloaded ({error}): give a copy as --data.path.") from error

    def rows() -> Iterator[Row]:
        for number, (text, label) in enumerate(zip(posts.data, posts.target, strict=True), 1):
            yield Row(f"20 Newsgroups ({split}), post {number}", {"text": text, "label": posts.target_names[label]})

    return Table(f"20 Newsgroups ({split})", ["text", "label"], rows)
