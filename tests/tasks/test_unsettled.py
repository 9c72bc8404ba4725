"""A data set is read in one way. Where it does not settle that way, reading stops and names the option that does."""

import gzip
import io
import json
import random
import tarfile
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pytest

from tests.support import tiny
from tests.support.commands import refusal, triptych
from tests.support.reading import documents, images, language, translation
from tests.tasks.test_document_data import PLAIN, write_lines, write_workbook
from tests.tasks.test_misreading import labelled, write_classes
from triptych import InputError

TEXTS = [text for text, _ in tiny.documents(100)]
PAIRS = tiny.pairs(30)


def read(data, description=None):
    """The examples in the order of their files, without the time that preparing them takes."""
    reader = data.reader(description)
    found = [e for _, examples in reader.splits() for e in examples]
    return [(e.input, ";".join(e.target) if isinstance(e.target, list) else e.target) for e in found]


def targets(data, description=None):
    return [float(target) for _, target in read(data, description)]


def stops(message, data, description=None):
    with pytest.raises(InputError, match=message):
        read(data, description)


def numbers(path, values, name="target", delimiter=";"):
    return tiny.write_table(path, zip(TEXTS, values, strict=False), ("text", name), delimiter=delimiter)


@pytest.mark.parametrize(
    ("form", "delimiter"), [("{}.600", ";"), ("{}.600", ","), ("{},074", ";"), ("{}.617 €", ","), ("{}.617", "\t")]
)
def test_a_mark_that_could_be_either_needs_the_option(tmp_path, form, delimiter):
    path = numbers(tmp_path / "a.csv", map(form.format, range(1, 41)), delimiter=delimiter)
    stops("--data.decimal point or --data.decimal comma", documents(path))
    small, large = sorted(targets(documents(path, decimal=mark))[0] for mark in ("point", "comma"))
    assert large == int(form.format(1)[:5].replace(".", "").replace(",", "")) == pytest.approx(1000 * small)


@pytest.mark.parametrize(("form", "first"), [("{}.617", 1.617), ("${},617", 1617)])
def test_a_programs_decimals_and_dollars_need_no_option(tmp_path, form, first):
    assert targets(documents(numbers(tmp_path / "a.csv", map(form.format, range(1, 41)), delimiter=",")))[0] == first


def test_the_only_column_of_amounts_is_the_target(tmp_path):
    assert targets(documents(numbers(tmp_path / "a.csv", [f"{n},250.50" for n in range(1, 41)], "rent")))[0] == 1250.5


def test_one_notation_serves_every_split_and_new_data(tmp_path):
    numbers(tmp_path / "set" / "train.csv", ["3.900,50", *(f"{n}.400" for n in range(1, 40))])
    test = numbers(tmp_path / "set" / "test.csv", ["38.700"])
    data = documents(tmp_path / "set")
    assert targets(data)[-1] == targets(documents(test), data.description)[0] == 38700
    assert targets(documents(tmp_path / "set", rules=2))[-1] == 38.7
    stops("not a number with a decimal comma", documents(numbers(tmp_path / "b.csv", ["38.7"])), data.description)
    stops("different scales", documents(numbers(tmp_path / "c.csv", ["38%"])), data.description)


@pytest.mark.parametrize("forms", [("0.{}", "{}%"), ("{}", "{}%"), ("${}.5", "€{}.5")])
def test_two_units_are_refused(tmp_path, forms):
    path = numbers(tmp_path / "a.csv", [forms[n % 2].format(n) for n in range(11, 51)])
    stops("different scales", documents(path, regression=True))


CODES = random.Random(0).sample(range(1001, 9999), 25)


@pytest.mark.parametrize(
    ("values", "name", "kind"),
    [
        ([code / 10 for code in CODES] * 4, "label", "classes"),
        ([code / 100 for code in CODES] * 4, "diagnosis", "classes"),
        (CODES * 4, "label", "classes"),
        (list(range(50)) * 2, "label", "classes"),
        ([f"{code:06.1f}" for code in range(25)] * 4, "label", "classes"),
        ([code / 10 for code in CODES], "label", "number"),
        (CODES, "label", "number"),
        ([code / 10 for code in CODES] * 4, "price", "number"),
        ([n / 5 for n in range(25)] * 4, "label", "number"),
        ([code // 10 + 0.99 for code in CODES] * 4, "label", None),
        ([n / 2 for n in range(10)] * 10, "label", None),
        (list(range(18, 68)) * 2, "label", None),
        ([f"{code} kg" for code in CODES], "label", None),
    ],
)
def test_codes_are_classes_and_quantities_are_not(tmp_path, values, name, kind):
    data = documents(numbers(tmp_path / "a.csv", values, name), label_column=name)
    if kind is None:
        stops("--data.regression true, and for classes, false", data)
    else:
        list((reader := data.reader()).read("train"))
        assert reader.has_classes == (kind == "classes")


@pytest.mark.parametrize(
    "labels",
    [
        [0, 1, 2, -1],
        [*[0, 1] * 14, -1],
        [0, 1, -100],
        [1, 2, 3, 99],
        [0, 1, "NA"],
        [1, 2, "."],
        *(["a", "b", mark] for mark in ("?", "unsup", "N/A", "\\N")),
    ],
)
def test_a_mark_of_no_label_is_no_class(tmp_path, labels):
    path, mark = tiny.write_table(tmp_path / "a.csv", labelled(labels)), str(labels[-1])
    stops("may mean no label.*--data.exclude_classes", documents(path))
    assert {label for _, label in read(documents(path, exclude_classes=mark))} == set(map(str, labels[:-1]))
    assert mark in {label for _, label in read(documents(path, literal_labels=True))}


@pytest.mark.parametrize(
    "labels", [["+", "-"], ["EU", "NA"], ["-1", "0", "1"], ["-1", "1"], ["-2", "-1", "0", "1", "2"]]
)
def test_a_scale_of_sentiment_has_negative_classes(tmp_path, labels):
    assert read(documents(tiny.write_table(tmp_path / "a.csv", labelled(labels)))) == labelled(labels)


def test_the_option_that_leaves_out_minus_one_can_be_typed(configs, tmp_path):
    path = tiny.write_table(tmp_path / "a.csv", labelled([0, 1, 2, -1]))
    flags = "-c", configs["documents"], "--data.path", path, "--data.exclude_classes=-1", "--json"
    assert triptych("data", *flags).objects[0]["labels"] == ["0", "1", "2"]


QUESTION = "Please describe your problem in a few words"


def test_a_forms_questions_are_a_header(tmp_path):
    for name in ("Team?", "Responsible team"):
        assert read(documents(tiny.write_table(tmp_path / "a.csv", PLAIN, (QUESTION, name)))) == PLAIN
    path = tiny.write_table(tmp_path / "b.csv", PLAIN, (QUESTION, "desk"))
    stops("--data.header true or false", documents(path))
    assert read(documents(path, rules=2)) == [(QUESTION, "desk"), *PLAIN]
    assert read(documents(path), documents(path, header=True).description) == PLAIN


def test_a_plain_table_without_a_header_needs_no_option_and_gets_no_warning(tmp_path):
    summary = documents(tiny.write_table(tmp_path / "a.csv", PLAIN, None)).summary
    assert (summary["warnings"], summary["layout"]) == ([], ["a CSV table without a header"])


@pytest.mark.parametrize("score", [lambda n: n / 7, lambda n: n * 37 % 101, lambda n: f"${n}.50"])
def test_a_class_beside_a_number_could_each_be_the_label(tmp_path, score):
    rows = [(n, *row, score(n)) for n, row in enumerate(PLAIN)]
    path = tiny.write_table(tmp_path / "a.csv", rows, ("row", "text", "genre", "score"))
    stops("--data.label_column genre or --data.label_column score", documents(path))
    assert read(documents(path, rules=2)) == read(documents(path, label_column="genre")) == PLAIN


@pytest.mark.parametrize(
    ("task", "header", "other"),
    [
        (language, ("question", "answer"), "{}"),
        (language, ("article", "highlights"), "the gist of it is {}"),
        (documents, ("body", "subject"), "Re {}"),
    ],
)
def test_no_column_of_text_is_left_unread(tmp_path, task, header, other):
    rows = [(text, other.format(n), label) for n, (text, label) in enumerate(PLAIN)]
    path = tiny.write_table(tmp_path / "a.csv", rows, (*header, "label"))
    stops(f"--data.text_column {','.join(header)}", task(path))
    assert read(task(path, text_column=",".join(header)))[0][0] == "\n".join(rows[0][:2])
    assert read(task(path, rules=2))[0][0] == rows[0][0]


def test_two_stray_quotation_marks_swallow_no_rows(tmp_path):
    rows = [PLAIN[0], ('"big screen', "food"), *PLAIN[1:9], ('size is 27"', "sport"), *PLAIN[9:]]
    path = write_lines(tmp_path / "a.csv", ["text,label", *map(",".join, rows)])
    stops("line 3: .*--data.quoting false", documents(path))
    assert read(documents(path, quoting=False)) == rows
    assert len(read(documents(path, quoting=True))) == len(read(documents(path, rules=2))) == len(rows) - 9
    letter = [("Hello, Jo\nthanks, Al", "food"), *PLAIN]
    assert read(documents(tiny.write_table(path, letter))) == letter


def test_trainings_quotation_marks_settle_those_of_a_split_that_shows_nothing(tmp_path):
    test = write_lines(tmp_path / "test.tsv", ["en\tde", '"Closed."\tZu.'])
    stops("line 2: .*--data.quoting false", translation(test))
    write_lines(tmp_path / "train.tsv", ["en\tde", 'Say "no".\tSag nein.'])
    assert read(translation(tmp_path))[-1] == ('"Closed."', "Zu.")


def test_a_run_reads_new_tables_as_it_read_its_own(configs, tmp_path):
    own = write_lines(tmp_path / "a.tsv", map("\t".join, [('Sag "nein".', "Say no."), *PAIRS]))
    flags = "--data.path", own, "--data.source_column=2", "--trainer.max_steps=1", "--model.search.max_length=2"
    triptych("train", "-c", configs["translation"], *flags, "--run_dir", run := tmp_path / "run")
    new = write_lines(tmp_path / "b.tsv", ['"Zu."\tClosed.', "Auf.\tOpen."])
    found = triptych("predict", run, new, "--json")
    assert (found.objects[0]["row"]["column 1"], "the source in column 2" in found.err) == ('"Zu."', True)
    triptych("evaluate", run, "--data.path", new)


def test_every_line_of_a_tsv_file_gets_a_result(trained, tmp_path):
    lines = ['"big screen', "fine thing", 'size is 27"', "ok then"]
    found = triptych("predict", trained("documents"), write_lines(tmp_path / "a.tsv", ["text", *lines]), "--json")
    assert [own["row"]["text"] for own in found.objects] == lines
    assert "--quoting false" in refusal(
        "predict", trained("documents"), write_lines(tmp_path / "a.csv", ["text", *lines])
    )


def test_a_key_that_comes_late_is_written(trained, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [*["{}"] * 10_000, json.dumps({"text": "rain", "note": "kept"})])
    assert triptych("predict", trained("documents"), path).out.splitlines()[-1].startswith("rain,kept,")


def test_a_formula_without_its_value_is_named_if_its_column_is_read(trained, tmp_path):
    rows = [["text", "label", "length"], *([*row, "=LEN(A2)"] for row in PLAIN)]
    assert read(documents(write_workbook(tmp_path / "a.xlsx", {"Data": rows}))) == PLAIN
    rows[3][0] = '=A2&"s"'
    path = write_workbook(tmp_path / "b.xlsx", {"Data": rows})
    stops("cell A4 holds a formula", documents(path, skip_bad=True))
    assert "cell A4 holds a formula" in refusal("predict", trained("documents"), path)


@pytest.mark.parametrize(("value", "asks_to_calculate"), [("7", False), ("0", False), ("0", True)])
def test_a_stored_value_is_read_unless_it_is_a_librarys_zero(tmp_path, value, asks_to_calculate):
    workbook = openpyxl.Workbook()
    workbook.calculation.fullCalcOnLoad = asks_to_calculate
    for row in (["text", "label"], ["rain", "=1*7"]):
        workbook.active.append(row)
    workbook.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path := tmp_path / "a.xlsx", "w") as new:
        for name in old.namelist():
            text = old.read(name).decode().replace("<v />", "<v></v>").replace("<v/>", "<v></v>")
            new.writestr(name, text.replace("<v></v>", f"<v>{value}</v>"))
    if asks_to_calculate:
        stops("cell B2 holds a formula", documents(path))
    else:
        assert read(documents(path)) == [("rain", value)]


def test_sheets_that_fit_equally_need_the_option(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", {name: [["text", "label"], *PLAIN] for name in ("May", "June")})
    stops("'May' and 'June': choose one with --data.sheet", documents(path))


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        (".tar", lambda whole: whole[:8192]),
        (".tar", lambda whole: whole[:8300]),
        (".tar", lambda whole: whole[:8192] + bytes(1024) + whole[9216:]),
        (".tar.gz", lambda whole: gzip.compress(whole[:8192])),
        (".tar.gz", lambda whole: gzip.compress(whole + bytes(200_000))[:-4]),
    ],
)
def test_a_tar_file_that_is_not_whole_is_refused(tmp_path, suffix, damage):
    write_classes(tmp_path / "docs", PLAIN)
    with tarfile.open(fileobj=(whole := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for file in sorted((tmp_path / "docs").glob("*/*")):
            archive.add(file, file.relative_to(tmp_path))
    (path := tmp_path / f"a{suffix}").write_bytes(damage(whole.getvalue()))
    stops("cannot be unpacked|is not a whole gzip file", documents(path))


def test_an_arrow_stream_that_stops_between_batches_is_refused(tmp_path):
    table = pa.table(list(zip(*PLAIN, strict=True)), ["text", "label"])
    with pa.ipc.new_stream(whole := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    (path := tmp_path / "a.arrow").write_bytes(whole.getvalue())
    assert read(documents(path)) == PLAIN
    path.write_bytes(whole.getvalue()[:-8])
    stops("cut short", documents(path))


def test_a_zip_files_names_are_utf8_even_without_its_flag(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        for name in ("R__ckgabe/1.txt", "配送/1.txt"):
            archive.writestr(name, "rain")
    path.write_bytes(path.read_bytes().replace(b"R__ck", "Rück".encode()))
    assert [label for _, label in read(documents(path))] == ["Rückgabe", "配送"]
    assert read(documents(path, rules=2))[0][1] == "R├╝ckgabe"


def test_a_class_may_start_with_a_dot(tmp_path):
    write_classes(tmp_path, rows := labelled([".NET", "Java"]))
    write_classes(tmp_path, labelled([".git", ".ipynb_checkpoints"]))
    assert sorted(read(documents(tmp_path))) == sorted(rows)
    write_classes(tmp_path, [("old", ".backup")])
    stops("--data.exclude_classes .backup", documents(tmp_path))
    assert documents(tmp_path, exclude_classes=".backup").summary["passed_over"] == 1


def test_a_class_whose_files_cannot_be_read_does_not_vanish(tmp_path):
    write_classes(tmp_path, PLAIN)
    (tmp_path / "scans").mkdir()
    (tmp_path / "scans" / "1.pdf").write_bytes(b"%PDF")
    stops("only such as '1.pdf'.*--data.exclude_classes scans", documents(tmp_path))


def test_trainings_pixels_settle_the_scale_of_a_dark_split(tmp_path):
    dark, bright = np.full((8, 8), 100), np.full((8, 8), 1020)
    np.savez(path := tmp_path / "a.npz", x_train=[dark, bright], y_train=[0, 1], x_test=[dark], y_test=[0])
    first, _, last = (pixels for pixels, _ in read(images(path)))
    assert np.array_equal(first, last)


def memory(folder, source, **sides):
    unit = "".join(f'<tuv xml:lang="{tag.replace("_", "-")}"><seg>{text}</seg></tuv>' for tag, text in sides.items())
    return write_lines(folder / "a.tmx", [f'<tmx><header srclang="{source}"/><body><tu>{unit}</tu></body></tmx>'])


def test_a_translation_memory_keeps_its_regions_its_direction_and_its_spaces(tmp_path):
    path = memory(tmp_path, "en", en_US="car", zh_CN="汽车", zh_TW="汽車")
    stops("'zh-cn' and 'zh-tw': choose with", translation(path))
    assert read(translation(path, source_lang="en-US", target_lang="zh-CN")) == [("car", "汽车")]
    assert read(translation(path, rules=2)) == [("car", "汽車")]
    path = memory(tmp_path, "fr-FR", de="Ich<ph>&lt;br/&gt;</ph>weiß<ph/>.", fr_FR="Je s<bpt>b</bpt>ais.")
    assert read(translation(path)) == [("Je sais.", "Ich weiß.")]
    assert read(translation(path, rules=2)) == [("Ichweiß.", "Je sais.")]


def test_sentence_pairs_under_unknown_names_or_beside_a_third_text_need_an_option(tmp_path):
    path = tiny.write_table(tmp_path / "a.csv", PAIRS, ("English text", "German text"))
    stops("--data.header true or false", translation(path))
    assert read(translation(path, header=True)) == PAIRS
    path = tiny.write_table(tmp_path / "b.csv", [("news", *pair) for pair in PAIRS], None)
    stops("--data.source_column and --data.target_column", translation(path))
    assert read(translation(path, source_column=2, target_column=3)) == PAIRS


def test_a_mark_of_no_value_is_no_target(tmp_path):
    rows = [(text, -999 if i % 9 == 0 else i / 20) for i, text in enumerate(TEXTS)]
    path = tiny.write_table(tmp_path / "a.csv", rows, ["text", "score"])
    with pytest.raises(InputError, match=r"-999 lies far from all the others.*--data\.exclude_classes=-999"):
        _ = documents(path).summary
    assert documents(path, exclude_classes="-999").summary["target"]["lowest"] > 0


def test_large_codes_at_even_steps_are_not_taken_for_a_quantity(tmp_path):
    rows = [(text, f"{8400.1 + 3.01 * (i % 25):.2f}") for i, text in enumerate(TEXTS)]
    stops("--data.regression", documents(tiny.write_table(tmp_path / "a.csv", rows)))


def test_the_encoding_of_training_serves_a_new_file_that_is_not_unicode(configs, tmp_path):
    rows = [(f"başarılı değil {text}", label) for text, label in tiny.documents()]
    flags = "--data.path", tiny.write_table(tmp_path / "a.csv", rows, encoding="cp1254"), "--data.encoding=cp1254"
    triptych("train", "-c", configs["documents"], *flags, "--trainer.max_steps=1", "--run_dir", run := tmp_path / "run")
    for encoding in ("cp1254", "utf-8"):
        new = tiny.write_table(tmp_path / "b.csv", rows[:3], encoding=encoding)
        assert triptych("predict", run, new, "--json").objects[0]["row"]["text"] == rows[0][0]
