import random
from collections import Counter

import numpy as np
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
    assigned, _ = carve(find_units(digests, groups), sparse.csr_array(np.eye(4, dtype=int)[labels]), [0.2, 0.2], 0)
    for column in (digests, groups):
        assert all(len(set(assigned[column == value])) == 1 for value in set(column) - {0})
    assert set(labels[assigned == -1]) == set(labels)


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
    assert len(reading.content(reading.translation(pairs, max_train=40))) == 40
