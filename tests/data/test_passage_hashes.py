"""Stored runs hold these hashes, so they are compared with a plain form that takes one passage at a time."""

import numpy as np
import pytest

from triptych.data import passage_hashes
from triptych.data.digests import digest, folded
from triptych.data.passage_hashes import hashes_of, passage_marks
from triptych.data.trained_on import TrainedOn


def plain_windows(passage):
    """Maps the start of each picked window to its hash."""
    hashes = list(folded(passage).encode())
    for half in (2**power for power in range(8)):
        pairs = zip(hashes, hashes[half:], strict=False)
        hashes = [((left ^ left >> 29) * 0x9E3779B97F4A7C15 + right) % 2**64 for left, right in pairs]
    return {start: value for start, value in enumerate(hashes) if value >> 61 == 0}


def plain_covering(windows):
    firsts = {start // 256: value for start, value in reversed(windows.items())}
    return {*firsts.values(), *list(windows.values())[-1:]}


def text(words, seed):
    generator = np.random.default_rng(seed)
    pieces = ["".join(generator.choice(list("abCdé"), 5)) for _ in range(50)]
    return " ".join(generator.choice([*pieces, "\n", "\n\n", "\t", "ﬁ\u00adn", "\n\u0301"], words))


@pytest.mark.parametrize("at_once", [100, 1 << 14])
def test_passages_hashed_together_have_the_hashes_that_each_has_alone(monkeypatch, at_once):
    monkeypatch.setattr(passage_hashes, "_WINDOWS_AT_ONCE", at_once)
    passages = ["", *(text(words, words) for words in (400, 3, 45, 50, 0, 300, 20)), "Plain  ASCII " * 40, " \n"]
    found = hashes_of(passages)
    for number, passage in enumerate(passages):
        windows, covering, lines = (own.values[own.passages == number].tolist() for own in found[:3])
        assert windows == list(plain_windows(passage).values())
        assert set(covering) == plain_covering(plain_windows(passage))
        assert lines == [digest(line) for line in map(folded, passage.split("\n")) if 24 <= len(line) < 320]
        assert found.sizes[number] == len(folded(passage).encode())
    assert len(found.windows.values) > len(found.covering.values) > 10 < len(found.lines.values)


def test_a_record_finds_the_copies_among_other_passages():
    seen, new = text(600, 1), text(600, 2)
    record = TrainedOn([passage_marks([seen])])
    assert record.holds_part_of([new, seen[700:].upper(), "", new + seen]).tolist() == [False, True, False, True]
    assert record.holds_part_of([]).tolist() == []
