import random

import numpy as np
import pytest

from tests.support import tiny
from tests.support.commands import triptych
from tests.support.reading import content, documents, images, warnings
from triptych.errors import InputError
from triptych.evaluation.scorer import resampled_intervals

SPLITS = ["train", "validation", "test"]


def notes(path, column, size=5, count=150):
    """Each text starts with its group."""
    rows = [(f"g{i // size}", f"g{i // size} {text}", label) for i, (text, label) in enumerate(tiny.documents(count))]
    return tiny.write_table(path, rows, [column, "text", "label"])


def is_parted(data):
    groups = [{text.split()[0] for text, _ in content(data, split)} for split in SPLITS]
    return sum(map(len, groups)) > len(set.union(*groups))


@pytest.mark.parametrize(
    "column", ["patient_id", "Patient ID", "PatientID", "userid", "speaker", "order_id", "id", "subject", "patient_nbr"]
)
def test_rows_with_one_id_stay_in_one_split(tmp_path, column):
    data = documents(notes(tmp_path / "a.csv", column))
    assert not is_parted(data)
    assert data.summary["grouped_by"] == [column]


def test_the_summary_says_so_and_an_option_turns_it_off(tmp_path):
    arguments = "data", "--config", "documents.yaml", "--data.path", notes(tmp_path / "a.csv", "patient_id")
    assert "the same 'patient_id' stay in one split" in " ".join(triptych(*arguments).out.split())
    assert "stay in one split" not in " ".join(triptych(*arguments, "--data.group_column", "false").out.split())
    assert is_parted(documents(tmp_path / "a.csv", group_column=False))


@pytest.mark.parametrize(("column", "size"), [("category_id", 5), ("store_id", 50), ("speaker", 75), ("row_id", 1)])
def test_kinds_of_rows_and_row_numbers_are_no_groups(tmp_path, column, size):
    assert documents(notes(tmp_path / "a.csv", column, size)).summary["grouped_by"] == []


def test_an_id_of_the_label_is_no_group(tmp_path):
    rows = [(i % 12, text, f"name {i % 12}") for i, (text, _) in enumerate(tiny.documents(120))]
    data = documents(tiny.write_table(tmp_path / "a.csv", rows, ["author_id", "text", "label"]))
    assert data.summary["label_counts"]["test"] == [1] * 12


def test_too_few_patients_are_refused_with_the_way_out(tmp_path):
    with pytest.raises(InputError, match=r"too few distinct groups.*'patient_id'.*--data\.group_column is false"):
        _ = documents(notes(tmp_path / "a.csv", "patient_id", 75)).summary


def test_a_column_of_any_name_is_a_group_if_it_gives_the_label_away(tmp_path):
    def grouped_by(label_of):
        rows = [(f"v{i // 4}", text, "abc"[label_of(i) % 3]) for i, (text, _) in enumerate(tiny.documents(120))]
        return documents(tiny.write_table(tmp_path / "a.csv", rows, ["vessel", "text", "label"])).summary["grouped_by"]

    assert (grouped_by(lambda i: i // 4), grouped_by(lambda i: i)) == (["vessel"], [])


def test_columns_that_link_all_rows_give_way_to_the_patient_or_ask_for_a_choice(tmp_path):
    rows = [(i // 5, i % 11, *row) for i, row in enumerate(tiny.documents(150))]
    path = tiny.write_table(tmp_path / "a.csv", rows, ["patient_id", "doctor_id", "text", "label"])
    assert documents(path).summary["grouped_by"] == ["patient_id"]
    path = tiny.write_table(tmp_path / "b.csv", rows, ["user_id", "product_id", "text", "label"])
    with pytest.raises(InputError, match=r"--data\.group_column user_id or --data\.group_column product_id"):
        _ = documents(path).summary


def test_a_missing_id_joins_nothing(tmp_path):
    rows = [("unknown" if i % 2 else i, *row) for i, row in enumerate(tiny.documents())]
    assert documents(tiny.write_table(tmp_path / "a.csv", rows, ["user", "text", "label"])).summary["grouped_by"] == []


@pytest.mark.parametrize("pair", [["premise", "hypothesis"], ["sentence1", "sentence2"]])
def test_the_hypotheses_of_a_premise_stay_together(tmp_path, pair):
    rows = [(f"g{i // 3} holds", text, label) for i, (text, label) in enumerate(tiny.documents())]
    assert not is_parted(documents(tiny.write_table(tmp_path / "a.csv", rows, [*pair, "label"])))


def test_the_images_of_a_patient_stay_together(tmp_path):
    for file in list(tiny.write_images(tmp_path).glob("*/*.png")):
        file.rename(file.with_name(f"patient{int(file.stem) // 2}_{file.name}"))
    corpus = images(tmp_path).corpus
    places = (corpus.take("place", corpus.splits[split]) for split in SPLITS)
    assert sum(len({place.split("patient")[-1][0] for place in own}) for own in places) == 10


def test_own_splits_that_part_a_patient_are_reported(tmp_path):
    rows = [(i % 30, *row) for i, row in enumerate(tiny.documents())]
    for name, part in {"train": rows[:80], "test": rows[80:]}.items():
        tiny.write_table(tmp_path / f"{name}.csv", part, ["patient", "text", "label"])
    assert "test split shares a 'patient' with train" in warnings(documents(tmp_path))


def test_copies_within_groups_do_not_narrow_an_interval():
    values = np.random.default_rng(0).random(40)
    copies, groups = values.repeat(9), np.arange(40).repeat(9)
    single = resampled_intervals(40, lambda rows: {"mean": values[rows].mean()})
    assert resampled_intervals(360, lambda rows: {"mean": copies[rows].mean()}, groups)["mean"] == pytest.approx(
        single["mean"]
    )


def test_evaluate_resamples_groups(trained, tmp_path):
    chance = random.Random(0)
    rows = [(i, text, chance.choice(list(tiny.TOPICS))) for i, (text, _) in enumerate(tiny.documents(30))]

    def interval(rows, *options):
        path = tiny.write_table(tmp_path / f"{len(rows)}.csv", rows, ["patient_id", "text", "label"])
        command = "evaluate", trained("documents"), "--data.path", path, "--json", "--no_baseline", *options
        return np.ptp(triptych(*command).objects[0]["intervals"]["test/accuracy"])

    assert interval(rows * 9) == pytest.approx(interval(rows), rel=0.2)
    assert interval(rows * 9, "--data.group_column", "false") < interval(rows) / 2
