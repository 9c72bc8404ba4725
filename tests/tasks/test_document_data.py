import csv
import gzip
import json
import os
import pickle
import zlib
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.utils import Bunch

from tests.support import tiny
from tests.support.reading import content, documents, layout, warnings
from triptych import InputError
from triptych.tasks.documents.config import DocumentOptions
from triptych.tasks.documents.data import DocumentData

AWKWARD = ['He said "no", then; left', "two\nlines", "NA", "null", "it’s £5 – naïve", "x" * 200_000, "=1+1"]
ROWS = tiny.documents(30) + [(text, "food") for text in AWKWARD]
PLAIN = tiny.documents(30)


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def write_jsonl(path, rows):
    return write_lines(path, [json.dumps({"text": text, "label": label}) for text, label in rows])


def write_workbook(path, sheets):
    workbook = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.tsv", "\t"), ("a.txt", "\t")])
def test_a_file_as_excel_saves_it_reads_as_a_clean_one(tmp_path, encoding, name, delimiter):
    top = [["Tickets, exported in May", ""], ["", ""], [" Text ", "LABEL "]]
    body = [row for text, label in ROWS for row in ([text, f" {label} "], ["", ""], [])]
    data = documents(tiny.write_table(tmp_path / name, top + body, None, encoding, delimiter=delimiter))
    assert content(data) == sorted(ROWS)
    assert data.summary["fingerprint"] == documents(write_jsonl(tmp_path / "a.jsonl", ROWS)).summary["fingerprint"]


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet", "xlsx"])
def test_every_format(tmp_path, suffix, zipped):
    path, records = tmp_path / f"a.{suffix}", [{"text": text, "label": label} for text, label in PLAIN]
    {
        "csv": lambda: tiny.write_table(path, PLAIN, quoting=csv.QUOTE_ALL),
        "jsonl": lambda: write_jsonl(path, PLAIN),
        "json": lambda: path.write_text(json.dumps(records, indent=2)),
        "parquet": lambda: pq.write_table(pa.Table.from_pylist(records), path),
        "xlsx": lambda: write_workbook(
            path, {"Notes": [["See over"]], "Data": [["Title"], [], ["text", "label"], *PLAIN]}
        ),
    }[suffix]()
    if zipped:
        (path := tmp_path / f"a.{suffix}.gz").write_bytes(gzip.compress(path.with_suffix("").read_bytes()))
    assert content(documents(path)) == sorted(PLAIN)


def test_a_quotation_mark_in_a_tsv_swallows_no_line(tmp_path):
    rows = [('"An open quote', "food"), *PLAIN[:9], ('5 inches"', "sport"), *PLAIN[9:]]
    assert content(documents(write_lines(tmp_path / "a.tsv", ["text\tlabel", *map("\t".join, rows)]))) == sorted(rows)


def test_labels_come_back_as_written(tmp_path):
    def labelled(labels):
        return [(text, labels[i % len(labels)]) for i, (text, _) in enumerate(PLAIN)]

    written = ["007", "7", "10", "NA", "None"]
    assert documents(tiny.write_table(tmp_path / "a.csv", labelled(written))).summary["labels"] == written
    assert (
        json.dumps(documents(write_jsonl(tmp_path / "a.jsonl", labelled([10, 2, 2.5]))).summary["labels"])
        == "[2, 2.5, 10]"
    )


def test_a_no_break_space_makes_no_new_class(tmp_path):
    rows = [(text, ("a b", "a\xa0b\xa0", "c")[i % 3]) for i, (text, _) in enumerate(PLAIN)]
    assert documents(tiny.write_table(tmp_path / "a.csv", rows)).summary["labels"] == ["a b", "c"]


def test_class_folders_of_text_files(tmp_path):
    for number, (text, label) in enumerate(PLAIN):
        (tmp_path / label).mkdir(exist_ok=True)
        (tmp_path / label / f"{number}.txt").write_text(text + "\r\n", encoding="utf-16" if number % 2 else "utf-8-sig")
    (tmp_path / "food" / ".DS_Store").write_bytes(b"\0\1")
    assert content(documents(tmp_path)) == sorted(PLAIN)


@pytest.mark.parametrize("name", ["val", "valid", "validation", "Dev"])
def test_a_folder_of_splits(tmp_path, name):
    for split, rows in {"train": PLAIN[:18], name: PLAIN[18:24], "test": PLAIN[24:] + PLAIN[:2]}.items():
        tiny.write_table(tmp_path / f"{split}.csv", rows)
    data = documents(tmp_path)
    assert content(data, "validation") == sorted(PLAIN[18:24])
    assert (data.summary["carved"], data.summary["test_in_train"]) == ([], 2)


def test_a_test_file_without_labels_is_set_aside(tmp_path):
    tiny.write_table(tmp_path / "train.csv", PLAIN)
    tiny.write_table(tmp_path / "test.csv", [["unlabelled"]], ["text"])
    data = documents(tmp_path)
    assert content(data) == sorted(PLAIN)
    assert "no labels in test.csv" in layout(data)


def test_a_folder_in_the_hubs_layout_goes_through_load_dataset(tmp_path):
    names = datasets.ClassLabel(names=list(tiny.TOPICS))
    (tmp_path / "plain").mkdir()
    for part, rows in {"first": PLAIN[:24], "second": PLAIN[24:]}.items():
        table = datasets.Dataset.from_list([{"text": t, "label": names.str2int(label)} for t, label in rows])
        table.cast_column("label", names).to_parquet(tmp_path / "plain" / f"{part}-00000-of-00001.parquet")
    files = [{"split": "train", "path": "plain/first-*"}, {"split": "test", "path": "plain/second-*"}]
    (tmp_path / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'plain', 'data_files': files}])}\n---\n"
    )
    data = documents(tmp_path, subset="plain")
    assert content(data, "test") == sorted(PLAIN[24:])
    assert content(data) == sorted(PLAIN)


@pytest.mark.parametrize("chosen", ["subject,body", ["Subject", "Body"]])
def test_text_columns_are_joined(tmp_path, chosen):
    rows = [(i, f"Re {i}", text, label) for i, (text, label) in enumerate(PLAIN)]
    data = documents(
        tiny.write_table(tmp_path / "a.csv", rows, ["Id", "Subject", "Body", "Category"]), text_column=chosen
    )
    assert content(data) == sorted((f"{subject}\n{body}", label) for _, subject, body, label in rows)
    assert data.summary["ignored_columns"] == ["Id"]


def test_several_labels_from_lists_or_delimited_cells(tmp_path):
    rows = [(text, [label, "extra"][: i % 4]) for i, (text, label) in enumerate(PLAIN)]
    listed = documents(write_jsonl(tmp_path / "a.jsonl", rows))
    path = tiny.write_table(tmp_path / "a.csv", [(text, " | ".join(labels)) for text, labels in rows])
    assert listed.summary["multilabel"]
    assert content(listed) == content(documents(path, label_separator="|")) == sorted((t, ";".join(x)) for t, x in rows)
    with pytest.raises(InputError, match=r"--data.label_separator '\|'"):
        documents(path, skip_bad=True).prepare_data()


@pytest.mark.parametrize("labels", [("1", "1.0", "10"), ("food", "Food", "sport")])
def test_labels_that_differ_only_in_form_are_classes_on_request(tmp_path, labels):
    path = tiny.write_table(tmp_path / "a.csv", [(text, labels[i % 3]) for i, (text, _) in enumerate(PLAIN)])
    with pytest.raises(InputError, match=f"'{labels[0]}' and '{labels[1]}' differ only in case or form"):
        documents(path).prepare_data()
    assert set(documents(path, literal_labels=True).summary["labels"]) == set(labels)


def test_a_class_too_small_to_split_is_pointed_out(tmp_path):
    data = documents(tiny.write_table(tmp_path / "a.csv", [*PLAIN, ("a roll", "bakery")]))
    assert "only in train: the class 'bakery'" in warnings(data)


def test_a_held_out_label_is_the_one_training_class_that_it_resembles(tmp_path):
    tiny.write_table(tmp_path / "train.csv", PLAIN)
    tiny.write_table(tmp_path / "test.csv", [("a bun", "FOOD")])
    assert content(documents(tmp_path), "test") == [("a bun", "food")]
    tiny.write_table(tmp_path / "train.csv", [*PLAIN, ("a roll", "Food")])
    with pytest.raises(InputError, match="the label 'FOOD' is not among training's"):
        documents(tmp_path, literal_labels=True).prepare_data()


@pytest.mark.parametrize(
    ("line", "cause"), [("bread, soup,food", "more cells"), ("no label,", "no label"), (",food", "no text")]
)
def test_a_bad_row_is_named_or_counted(tmp_path, line, cause):
    path = write_lines(tmp_path / "a.csv", ["text,label", '"two\nlines",food', line, *map(",".join, PLAIN)])
    with pytest.raises(InputError, match=f"a.csv, line 4: .*{cause}.*--data.skip_bad"):
        documents(path).prepare_data()
    skipping = documents(path, skip_bad=True)
    assert (skipping.summary["skipped"], len(content(skipping))) == (1, len(PLAIN) + 1)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": ["Opinion,Stars", "good,5"]}, "no column 'text'.*'Opinion' and 'Stars'.*--data.text_column"),
        ({"a.csv": ["text,topic,intent", "good,a,b"]}, "'topic' and 'intent' could each be the label"),
        ({"a.csv": ["text,label", "one,a", "two,a"]}, "the one class 'a'"),
        ({"a.csv": ["text,label", "one,a", '"two,b', "three,a"]}, "line 3: a quoted cell"),
        ({"a.csv": ["text,label", "one,a", "two,b"]}, "too few distinct examples"),
        ({"a.csv": ["text,label"]}, "no training examples"),
        ({"a.csv": []}, "is empty"),
        ({"a.csv": ["text,label", *(f"t,{i}" for i in range(30_001))]}, "limit of 30,000 classes"),
        ({"a.jsonl": ['{"text": "one", "label": 1}', "{oops"]}, "line 2: it is not one JSON object"),
        ({"a.xlsx": ["text,label"]}, "cannot be read as an .xlsx"),
        ({"a.parquet": ["text,label"]}, "cannot be read as Parquet"),
        ({"a.csv": ["text,label"], "b.csv": ["text,label"]}, "unclear which to read"),
        (
            {"train.csv": ["text,label", "x,a", "y,b"], "test.csv": ["text,label", "z,c"]},
            "test.csv, line 2: the label 'c'",
        ),
    ],
)
def test_refusals(tmp_path, files, message):
    for name, lines in files.items():
        write_lines(tmp_path / name, lines)
    with pytest.raises(InputError, match=message):
        documents(tmp_path).prepare_data()


def test_truncation_is_counted(tmp_path):
    data = documents(tiny.write_table(tmp_path / "a.csv", [*PLAIN, ("soup " * 500, "food")]), max_length=100)
    assert data.summary["truncated"]["examples"] == 1
    assert data.summary["lengths"]["text"]["p100"] >= 500
    assert "1 documents are cut to 100 tokens" in warnings(data)


def test_the_cache_is_reused_until_the_file_changes(tmp_path):
    path = tiny.write_table(tmp_path / "a.csv", PLAIN)
    first = documents(path).folder
    assert documents(path, batch_size=3).folder == first
    path.write_bytes(path.read_bytes().replace(b"food", b"meal"))
    assert "meal" in documents(path).summary["labels"]


def test_20_newsgroups_by_name_from_scikit_learns_own_cache():
    names, rows = list(tiny.TOPICS), tiny.documents(60)
    splits = {
        split: Bunch(data=[text for text, _ in part], target=[names.index(y) for _, y in part], target_names=names)
        for split, part in (("train", rows[:50]), ("test", rows[50:]))
    }
    (home := Path(os.environ["TRIPTYCH_CACHE"], "sklearn")).mkdir(parents=True)
    (home / "20news-bydate_py3.pkz").write_bytes(zlib.compress(pickle.dumps(splits)))
    data = DocumentData(DocumentOptions(path="sklearn:20newsgroups"))
    assert data.summary["splits"] == {"train": 44, "validation": 6, "test": 10}
    assert [(example.input, *example.target) for example in data.examples(data.corpus.splits["test"])] == rows[50:]
