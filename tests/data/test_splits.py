import itertools
import random
from collections import Counter
from unicodedata import normalize

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from tests.support import reading, tiny
from tests.support.reading import content, documents
from triptych.data.splits import carve, draw, find_units

SPLITS = ["train", "validation", "test"]


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 12), st.integers(0, 3)), min_size=1, max_size=80))
def test_duplicates_and_groups_stay_together_and_every_class_stays_in_train(rows):
    digests, groups, labels = np.array(rows).T
    grouped, count = np.flatnonzero(groups), len(rows)
    units = find_units(count, np.r_[:count, grouped], np.r_[digests, 100 + groups[grouped]])
    held = carve(units, sparse.csr_array(np.eye(4, dtype=int)[labels]), np.full(4, 3), np.ones(count, bool))
    for column in (digests, groups):
        assert all(len(set(held[column == value])) == 1 for value in set(column) - {0})
    assert set(labels[~held]) == set(labels)


def test_carving_is_stratified_on_data_sorted_by_class(tmp_path):
    rows = [(f"{label} {i}", label) for label, count in {"a": 200, "b": 30, "rare": 2}.items() for i in range(count)]
    data = documents(tiny.write_table(tmp_path / "a.csv", rows))
    counts = [Counter(label for _, label in content(data, split)) for split in SPLITS]
    assert counts == [{"a": 160, "b": 24, "rare": 2}, {"a": 20, "b": 3}, {"a": 20, "b": 3}]


def test_a_split_depends_on_its_own_seed_and_not_on_the_order_of_rows(tmp_path):
    rows = tiny.documents()
    path = tiny.write_table(tmp_path / "a.csv", rows)
    shuffled = tiny.write_table(tmp_path / "b.csv", random.Random(0).sample(rows, len(rows)))
    assert content(documents(path), "test") == content(documents(shuffled), "test")
    assert content(documents(path), "test") != content(documents(path, split_seed=1), "test")


def test_a_group_column(tmp_path):
    rows = [(f"customer{i // 5} {text}", label, i // 5) for i, (text, label) in enumerate(tiny.documents())]
    data = documents(tiny.write_table(tmp_path / "a.csv", rows, ["text", "label", "Customer"]), group_column="customer")
    customers = [{text.split()[0] for text, _ in content(data, split)} for split in SPLITS]
    assert sum(map(len, customers)) == len(set.union(*customers)) == 18


def test_a_draw_keeps_each_classs_share_and_follows_its_seed():
    strata = np.array(["a"] * 700 + ["b"] * 200 + ["c"] * 100)
    chosen = draw(strata, 50, seed=0)
    assert np.unique(strata[chosen], return_counts=True)[1].tolist() == [35, 10, 5]
    assert (chosen == draw(strata, 50, seed=0)).all()
    assert (chosen != draw(strata, 50, seed=1)).any()
    assert draw(strata, 1000, seed=0).all()


def test_max_train_and_max_test_read_part_of_each_split(tmp_path):
    rows = tiny.documents(150)
    tiny.write_table(tmp_path / "train.csv", rows[:90])
    tiny.write_table(tmp_path / "test.csv", rows[90:])
    data = reading.documents(tmp_path, max_train=30, max_test=9)
    assert data.summary["label_counts"] == {"train": [9] * 3, "validation": [1] * 3, "test": [3] * 3}
    assert set(reading.content(data, "test")) < set(rows[90:])
    pairs = tiny.write_table(tmp_path / "pairs" / "all.csv", tiny.pairs(), ("en", "de"))
    sizes = reading.translation(pairs, max_train=40).summary["splits"]
    assert sizes == {"train": 36, "validation": 4, "test": 15}


@pytest.mark.parametrize(
    "options",
    [
        {"min_validation": 200},
        {"validation_fraction": 0.3},
        {"max_train": 20},
        {"lowercase": True},
        {"tokens": "bytes"},
    ],
    ids=str,
)
def test_the_test_split_does_not_depend_on_other_settings(tmp_path, options):
    path = tiny.write_table(tmp_path / "a.csv", tiny.documents())
    assert content(documents(path, **options), "test") == content(documents(path), "test")


def test_a_smaller_test_split_is_part_of_a_larger(tmp_path):
    path = tiny.write_table(tmp_path / "a.csv", tiny.documents())
    assert set(content(documents(path), "test")) < set(content(documents(path, test_fraction=0.3), "test"))


def test_the_test_images_do_not_depend_on_their_size(tmp_path):
    tiny.write_images(tmp_path)
    small, large = (reading.images(tmp_path, image_size=size).corpus.splits["test"].tolist() for size in (4, 8))
    assert small == large


@pytest.mark.parametrize(("suffix", "other"), [("png", "bmp"), ("jpg", "jpg")])
def test_the_test_images_do_not_depend_on_their_files_tags_or_format(tmp_path, suffix, other):
    def chosen(name, suffix, **saving):
        for colour, seed in itertools.product(tiny.COLOURS, range(20)):
            (folder := tmp_path / name / colour).mkdir(parents=True, exist_ok=True)
            tiny.picture(colour, seed).save(folder / f"{seed}.{suffix}", **saving)
        return reading.images(tmp_path / name).corpus.splits["test"].tolist()

    assert chosen("plain", suffix) == chosen("tagged", other, comment="holiday")


def parted(data, key):
    """The keys that are in more than one split."""
    found = [{key(text) for text, _ in content(data, split)} for split in SPLITS]
    assert all(found)
    return [own for own, count in Counter(own for keys in found for own in keys).items() if count > 1]


@pytest.mark.parametrize(
    "change", [str.upper, lambda t: f"\u200b{t}", lambda t: t.replace(" ", " \t"), lambda t: normalize("NFD", t + " ")]
)
def test_copies_that_differ_in_case_spacing_or_composition_stay_together(tmp_path, change):
    rows = [(form(text), label) for text, label in tiny.documents() for form in (str, change)]
    data = documents(tiny.write_table(tmp_path / "a.csv", rows))
    assert not parted(data, lambda text: tuple(normalize("NFC", text).lower().replace("\u200b", "").split()))


def test_documents_that_differ_only_past_the_models_length_stay_together(tmp_path):
    rows = [(f"{n} {n} {n} {n} {text}", "ab"[n % 2]) for i, (text, _) in enumerate(tiny.documents()) for n in [i // 3]]
    assert not parted(documents(tiny.write_table(tmp_path / "a.csv", rows), max_length=4), lambda t: t.split()[0])


def test_a_pair_and_its_reverse_stay_together(tmp_path):
    texts = [text for text, _ in tiny.documents(60)]
    rows = [(*pair[::way], n % 2) for n, pair in enumerate(itertools.pairwise(texts)) for way in (1, -1)]
    data = documents(tiny.write_table(tmp_path / "a.csv", rows, ["question1", "question2", "label"]))
    assert not parted(data, lambda text: frozenset(text.split("\t")))
    both_ways = [pair[::way] for pair in tiny.pairs() for way in (1, -1)]
    data = reading.translation(tiny.write_table(tmp_path / "b.csv", both_ways, ["source", "target"]))
    assert {pair[::-1] for pair in content(data, "test")} == set(content(data, "test"))


def test_a_second_copy_of_a_text_does_not_train_on_what_the_first_holds_out(tmp_path):
    chance = random.Random(0)
    lines = [" ".join(f"w{chance.randrange(10**6)}" for _ in range(8)) for _ in range(600)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    (tmp_path / "b.txt").write_text("\n".join(["A heading that shifts every cut"] * 9 + lines))
    data = reading.language(tmp_path)
    train, test = (
        {line for text, _ in content(data, split) for line in text.split("\n") if line} for split in ("train", "test")
    )
    assert len(train & test) < 0.05 * len(test) < len(train)
