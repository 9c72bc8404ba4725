import json

import pytest

from tests.support import tiny
from tests.support.commands import triptych
from tests.support.reading import content, documents, images, translation
from triptych.errors import InputError

ROWS = tiny.documents(300)


def marked(path, column, marks):
    """The last two tenths get the second and the third mark."""
    rows = [(marks[(i >= 240) + (i >= 270)], *row) for i, row in enumerate(ROWS)]
    return tiny.write_table(path, rows, [column, "text", "label"])


@pytest.mark.parametrize(
    ("column", "marks"),
    [
        ("split", ["train", "dev", "test"]),
        ("Subset", ["TRAIN", "Val", " test "]),
        ("Usage", ["Training", "PublicTest", "PrivateTest"]),
        ("part", ["training", "validation", "holdout"]),
        ("source", ["train.csv", "dev.csv", "test.csv"]),
        ("set", ["", "valid", "test"]),
    ],
)
def test_a_column_of_names_is_followed(tmp_path, column, marks):
    data = documents(marked(tmp_path / "a.csv", column, marks))
    assert (content(data, "validation"), content(data, "test")) == (sorted(ROWS[240:270]), sorted(ROWS[270:]))
    assert data.summary["columns"]["split"] == [column] and not data.summary["carved"]


@pytest.mark.parametrize(
    ("column", "no", "yes", "split"),
    [
        ("is_valid", False, True, "validation"),
        ("isTest", 0, 1, "test"),
        ("holdout", "", "x", "test"),
        ("is_train", "yes", "no", "test"),
    ],
)
def test_a_flag_is_followed(tmp_path, column, no, yes, split):
    data = documents(marked(tmp_path / "a.csv", column, [no, no, yes]))
    assert content(data, split) == sorted(ROWS[270:])
    assert content(data) == sorted(ROWS)


@pytest.mark.parametrize(
    ("column", "marks", "cause"),
    [
        ("split", [0, 1, 2], "may mark splits"),
        ("train_test", [0, 0, 1], "may mark splits"),
        ("split", ["train", "unsup", "test"], "line 242.*names no single split"),
        ("subset", ["entraînement", "entraînement", "test"], "line 2.*names no single split"),
        ("is_valid", [True, False, False], "true for most rows"),
    ],
)
def test_an_unclear_column_is_refused_until_an_option_settles_it(tmp_path, column, marks, cause):
    path = marked(tmp_path / "a.csv", column, marks)
    with pytest.raises(InputError, match=f"{cause}.*--data.split_column"):
        _ = documents(path).summary
    assert documents(path, split_column=False).summary["carved"] == ["validation", "test"]


def test_an_option_names_any_flag(tmp_path):
    data = documents(marked(tmp_path / "a.csv", "recent", [0, 0, 1]), split_column="recent")
    assert content(data, "test") == sorted(ROWS[270:])


@pytest.mark.parametrize(("column", "labels"), [("label", ["train", "test"]), ("is_valid", ["True", "False"])])
def test_a_label_is_no_split(tmp_path, column, labels):
    rows = [(text, labels[i % 2]) for i, (text, _) in enumerate(ROWS)]
    data = documents(tiny.write_table(tmp_path / "a.csv", rows, ["text", column]))
    assert sorted(data.summary["labels"]) == sorted(labels)


def test_sentence_pairs_follow_it_too(tmp_path):
    rows = [(*pair, "test" if i < 20 else "train") for i, pair in enumerate(tiny.pairs())]
    data = translation(tiny.write_table(tmp_path / "a.csv", rows, ["en", "de", "split"]), max_train=50)
    assert content(data, "test") == sorted(tiny.pairs()[:20])
    assert len(content(data)) == 70


def test_the_hubs_records_of_translations_follow_it_too(tmp_path):
    pairs = enumerate(tiny.pairs())
    records = [{"translation": {"en": en, "de": de}, "split": "test" if i < 20 else "train"} for i, (en, de) in pairs]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert content(translation(tmp_path / "a.jsonl"), "test") == sorted(tiny.pairs()[:20])


def test_a_mark_inside_a_record_is_followed(tmp_path):
    marks = ["train"] * 270 + ["test"] * 30
    records = [
        {"text": t, "label": label, "meta": {"split": mark}} for (t, label), mark in zip(ROWS, marks, strict=True)
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert content(documents(tmp_path / "a.jsonl"), "test") == sorted(ROWS[270:])


def test_splits_in_a_table_beside_class_folders_are_followed_or_refused(tmp_path):
    files = sorted(tiny.write_images(tmp_path).glob("*/*"))
    rows = [(file.relative_to(tmp_path), "train" if int(file.stem) > 5 else "test", file.parent.name) for file in files]
    tiny.write_table(tmp_path / "metadata.csv", [row[:2] for row in rows], ["file_name", "split"])
    with pytest.raises(InputError, match=r"add a column named label.*--data\.split_column false"):
        _ = images(tmp_path).summary
    assert images(tmp_path, split_column=False).summary["splits"] == {"train": 48, "validation": 6, "test": 6}
    tiny.write_table(tmp_path / "metadata.csv", rows, ["file_name", "split", "label"])
    assert images(tmp_path).summary["splits"]["test"] == 18


def test_one_table_above_the_folders_of_the_splits_follows_them(tmp_path):
    tiny.write_images(tmp_path / "train")
    tiny.write_images(tmp_path / "test", 4, first_seed=20)
    rows = [(file.relative_to(tmp_path), file.parent.name) for file in sorted(tmp_path.glob("*/*/*"))]
    corpus = images(tiny.write_table(tmp_path / "metadata.csv", rows, ["file_name", "label"])).corpus
    lines = [int(place.rpartition(" ")[2]) for place in corpus.take("place", corpus.splits["test"])]
    assert lines == list(range(2, 14))


def test_evaluate_scores_the_rows_that_are_marked_for_the_test(trained, tmp_path):
    path = marked(tmp_path / "a.csv", "split", ["train", "train", "test"])
    (found,) = triptych("evaluate", trained("documents"), "--data.path", path, "--json", "--no_baseline").objects
    assert (found["data"]["split"], found["data"]["examples"]) == ("test", 30)
