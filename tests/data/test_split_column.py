import pytest

from tests.support import tiny
from tests.support.commands import triptych
from tests.support.reading import content, documents, translation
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
        ("split", ["train", "unsup", "test"], "line 242.*names no single split"),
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


def test_evaluate_scores_the_rows_that_are_marked_for_the_test(trained, tmp_path):
    path = marked(tmp_path / "a.csv", "split", ["train", "train", "test"])
    (found,) = triptych("evaluate", trained("documents"), "--data.path", path, "--json", "--no_baseline").objects
    assert (found["data"]["split"], found["data"]["examples"]) == ("test", 30)
