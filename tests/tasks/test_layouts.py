"""Data sets as they are downloaded. Each must give the examples of its plain form."""

import json
import shutil
import sys

import datasets
import numpy as np
import pandas as pd
import pillow_heif
import pytest
from PIL import Image

from tests.support import tiny
from tests.support.commands import triptych
from tests.support.reading import content, documents, images, language, translation, warnings
from triptych import InputError
from triptych.data.files import text
from triptych.data.stored_tokenizer import tokenizer_from_json
from triptych.tasks.images.pixels import load_pixels

ROWS, PAIRS = tiny.documents(30), tiny.pairs(30)
FRAME = pd.DataFrame(ROWS, columns=["text", "label"])
SWAPPED = [(label, words) for words, label in ROWS]


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


DOCUMENTS = {
    "a.csv": lambda path: tiny.write_table(path, SWAPPED, None),
    "ids.tsv": lambda path: tiny.write_table(path, [(n, *row) for n, row in enumerate(ROWS)], None, delimiter="\t"),
    "odd.csv": lambda path: tiny.write_table(path, [(*row, "") for row in SWAPPED], ("v1", "v2", "")),
    "numbered.csv": lambda path: pd.DataFrame(ROWS).to_csv(path),
    "named.csv": lambda path: tiny.write_table(path, ROWS, ("text", "food")),
    "bare.xlsx": lambda path: FRAME.to_excel(path, header=False, index=False),
    "a.train": lambda path: write(path, [f"__label__{label} {words}" for words, label in ROWS]),
    "a.feather": FRAME.to_feather,
    "saved": lambda path: (
        datasets.Dataset.from_pandas(FRAME).class_encode_column("label").save_to_disk(path, num_shards=2)
    ),
    "lists.json": lambda path: write(path, [json.dumps(FRAME.to_dict("list"), indent=1)]),
    **{
        f"{orient}.json": lambda path, orient=orient: FRAME.to_json(path, orient=orient)
        for orient in ("columns", "index", "split", "table", "values")
    },
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_documents_are_read_and_predicted_on(trained, tmp_path, name):
    DOCUMENTS[name](path := tmp_path / name)
    assert content(documents(path)) == sorted(ROWS)
    plain, found = (
        [(own["label"], own["probability"]) for own in triptych("predict", trained("documents"), p, "--json").objects]
        for p in (tiny.write_table(tmp_path / "plain.csv", ROWS), path)
    )
    assert found == plain


def test_a_run_on_unnamed_columns_scores_and_predicts_on_other_tables(configs, tmp_path):
    rows = [(label, f"on {words}", words) for words, label in tiny.documents()]
    data, run = tiny.write_table(tmp_path / "Collection", rows, None, delimiter="\t"), tmp_path / "run"
    triptych("train", "-c", configs["documents"], "--data.path", data, "--run_dir", run)
    expected = [own["label"] for own in triptych("predict", run, data, "--json").objects]
    unlabelled = tiny.write_table(tmp_path / "b.csv", [row[1:] for row in rows], None)
    assert [own["label"] for own in triptych("predict", run, unlabelled, "--json").objects] == expected
    (report,) = triptych("evaluate", run, "--data.path", data, "--json", "--no_baseline").objects
    assert report["metrics"]["test/accuracy"] == np.mean([a == row[0] for a, row in zip(expected, rows, strict=True)])


def test_an_ambiguous_table_shows_the_options_that_settle_it(tmp_path):
    path = tiny.write_table(tmp_path / "a.csv", [("ab"[n % 2], *row) for n, row in enumerate(SWAPPED)], None)
    with pytest.raises(InputError, match=r"as in 'a', 'food' .* --data.label_column 1 or --data.label_column 2\."):
        documents(path).prepare_data()
    assert content(documents(path, label_column=2)) == sorted(ROWS)
    assert content(documents(path, label_column="2", header=True)) == sorted(ROWS[1:])


def test_a_name_that_starts_as_a_comment_does_chooses_its_column(configs, tmp_path):
    path = tiny.write_table(
        tmp_path / "a.csv", [(*row, n % 2) for n, row in enumerate(ROWS)], ("text", "label", "# stars")
    )
    flags = "-c", configs["documents"], "--data.path", path, "--data.label_column", "# stars"
    assert triptych("data", *flags, "--json").objects[0]["labels"] == ["0", "1"]


def test_columns_that_are_left_out_and_matter_are_pointed_out(tmp_path):
    rows = [(*row, row[0][::-1]) for row in ROWS]
    with pytest.raises(InputError, match=r"--data\.pair_column answer"):
        documents(tiny.write_table(tmp_path / "a.csv", rows, ("text", "label", "answer"))).prepare_data()


def test_images_beside_their_masks_are_no_two_classes(tmp_path):
    for folder in ("images", "annotations"):
        saved(folder + "/{colour}_{n}.png")(tmp_path)
    with pytest.raises(InputError, match="do not look like classes"):
        images(tmp_path).prepare_data()


def test_a_label_that_changes_only_late_in_a_sorted_table_is_found(tmp_path):
    rows = [("fixed", "ab"[n > 2100], f"some words and {n:x}") for n in range(2200)]
    assert documents(tiny.write_table(tmp_path / "a.csv", rows, None)).summary["labels"] == ["a", "b"]


def test_a_text_that_a_spreadsheet_has_split_is_joined(tmp_path):
    rows = [*SWAPPED, ("food", "bread", "and cheese")]
    assert ("bread,and cheese", "food") in content(
        documents(tiny.write_table(tmp_path / "a.csv", rows, ("v1", "v2", "")))
    )


@pytest.mark.parametrize("also", [False, True])
def test_a_column_for_each_label(tmp_path, also):
    labels = [{label, "food"} if also and n % 4 else {label} for n, (_, label) in enumerate(ROWS)]
    rows = [(n, ROWS[n][0], *(int(topic in own) for topic in tiny.TOPICS)) for n, own in enumerate(labels)]
    tiny.write_table(tmp_path / "train.csv", rows, ("id", "comment_text", *tiny.TOPICS))
    tiny.write_table(tmp_path / "test.csv", [row[:2] for row in rows], ("id", "comment_text"))
    tiny.write_table(tmp_path / "test_labels.csv", [(0, -1, -1, -1)], ("id", *tiny.TOPICS))
    data = documents(tmp_path)
    assert content(data) == sorted((row[1], ";".join(sorted(own))) for row, own in zip(rows, labels, strict=True))
    assert data.summary["multilabel"] == also
    assert documents(tmp_path, label_column="food,sport").summary["labels"] == ["food", "sport"]


@pytest.mark.parametrize("name", ["a.xlsx", "a.json", "saved"])
def test_splits_in_one_file_or_a_saved_folder(tmp_path, name):
    frames, path = {"test": FRAME[24:], "train": FRAME[:18], "val": FRAME[18:24]}, tmp_path / name
    if name == "a.xlsx":
        with pd.ExcelWriter(path) as workbook:
            for split, frame in frames.items():
                frame.to_excel(workbook, sheet_name=f"{split.title()} set", index=False)
    elif name == "a.json":
        write(path, [json.dumps({split: frame.to_numpy().tolist() for split, frame in frames.items()})])
    else:
        parts = {split: datasets.Dataset.from_pandas(frame) for split, frame in frames.items()}
        datasets.DatasetDict(parts).save_to_disk(path)
    found = [content(documents(path), split) for split in ("train", "validation", "test")]
    assert found == [sorted(ROWS[:18]), sorted(ROWS[18:24]), sorted(ROWS[24:])]


def test_a_stored_run_keeps_the_one_sheet_that_it_read(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as workbook:
        FRAME[:24].to_excel(workbook, sheet_name="train", index=False)
        FRAME[24:].to_excel(workbook, sheet_name="test", index=False)
    assert content(documents(path, detect_layout=False, rules=2)) == sorted(ROWS[:24])


PICTURES = [(tiny.picture(colour, seed), colour) for colour in tiny.COLOURS for seed in range(6)]
PIXELS = np.stack([picture for picture, _ in PICTURES])
COLOURS = [colour for _, colour in PICTURES]


def pictures(data):
    examples = (e for rows in data.corpus.splits.values() for e in data.examples(rows))
    return sorted((e.input.tobytes(), *e.target) for e in examples)


def saved(pattern, *tables):
    def save(folder):
        for number, (picture, colour) in enumerate(PICTURES):
            (path := folder / pattern.format(n=number, colour=colour, half=number % 2)).parent.mkdir(
                parents=True, exist_ok=True
            )
            picture.save(path)
        for name, header, row in tables:
            tiny.write_table(
                folder / name, [[c.format(n=n, colour=colour) for c in row] for n, colour in enumerate(COLOURS)], header
            )
        return folder

    return save


def beside_a_test_set(folder):
    saved("train/{n}.png", ("labels.csv", ("id", "breed"), ("{n}", "{colour}")))(folder)
    (folder / "test").mkdir()
    Image.new("RGB", (8, 8)).save(folder / "test" / "1.png")
    tiny.write_table(folder / "sample_submission.csv", [(1, "red")], ("id", "breed"))
    return folder


def arrays(pixels):
    return lambda folder: np.savez(folder / "a.npz", x_train=pixels, y_train=COLOURS) or folder / "a.npz"


def pixel_columns(header):
    rows = [(colour, *image.ravel()) for colour, image in zip(COLOURS, PIXELS, strict=True)]
    return lambda folder: tiny.write_table(
        folder / "a.csv", rows, header and ("label", *map(header.format, range(192)))
    )


IMAGES = {
    "nested twice": saved("archive/Pets/{colour}/{n}.png"),
    "splits, nested twice": saved("x/seg_train/seg_train/{colour}/{n}.png"),
    "in the name": saved("train/{colour}.{n}.png"),
    "in the name, nested twice": saved(
        "train/train/{colour}.{n}.png", ("sampleSubmission.csv", ("id", "label"), ("{n}", "{n}"))
    ),
    "in the name, in brackets": saved("{colour} ({n}).png"),
    "ids": beside_a_test_set,
    "ids in parts": saved("images_part_{half}/i{n}.png", ("meta.csv", ("image_id", "dx"), ("i{n}", "{colour}"))),
    "names": saved("all/{n}.png", ("train.csv", None, ("{n}.png", "{colour}"))),
    "beside a table": saved("{colour}/{n}.png", ("sources.csv", ("file", "site"), ("{n}.png", "a"))),
    "pixel columns": pixel_columns("pixel{}"),
    "npz": arrays(PIXELS),
    "npz, channels first, to 1": arrays(PIXELS.transpose(0, 3, 1, 2) / 255),
    "npz, flat": arrays(PIXELS.reshape(18, -1)),
    "npz, flat planes": arrays(PIXELS.transpose(0, 3, 1, 2).reshape(18, -1)),
    "in one cell": lambda folder: tiny.write_table(
        folder / "a.csv",
        [(c, " ".join(map(str, p.ravel()))) for c, p in zip(COLOURS, PIXELS, strict=True)],
        ("emotion", "pixels"),
    ),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images_are_read_and_predicted_on(trained, tmp_path, name):
    path = IMAGES[name](tmp_path)
    expected = sorted((image.transpose(2, 0, 1).tobytes(), c) for image, c in zip(PIXELS, COLOURS, strict=True))
    assert pictures(images(path)) == expected
    given = path / "labels.csv" if name == "ids" else path
    assert sorted(own["label"] for own in triptych("predict", trained("images"), given, "--json").objects) == COLOURS


@pytest.mark.parametrize("is_first", [True, False])
def test_pixels_without_a_header_have_their_label_at_either_end(tmp_path, is_first):
    grey = np.pad(PIXELS[:, 1:-1, 1:-1, 0], [(0, 0), (1, 1), (1, 1)])
    rows = [(n // 6, *image.ravel()) if is_first else (*image.ravel(), n // 6) for n, image in enumerate(grey)]
    found = pictures(images(tiny.write_table(tmp_path / "a.csv", rows, None)))
    assert found == sorted((image.tobytes(), str(n // 6)) for n, image in enumerate(grey))


def test_an_id_never_finds_another_splits_image(tmp_path):
    (beside_a_test_set(tmp_path) / "train" / "0.png").rename(tmp_path / "test" / "0.png")
    with pytest.raises(InputError, match=r"line 2: .* does not exist"):
        images(tmp_path).prepare_data()


def test_a_cameras_prefixes_are_no_classes(tmp_path):
    for number, (picture, _) in enumerate(PICTURES):
        picture.save(tmp_path / f"{['IMG', 'DSC'][number % 2]}_{number}.png")
    with pytest.raises(InputError, match="Nor do its files' names show a class"):
        images(tmp_path).prepare_data()


def test_heic_is_read_with_the_extra_and_named_without_it(tmp_path, monkeypatch):
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), (200, 30, 30))).save(path := tmp_path / "a.heic")
    np.testing.assert_allclose(load_pixels(path, 2, 3)[:, 0, 0], (200, 30, 30), atol=4)
    monkeypatch.delitem(Image.OPEN, "HEIF")
    with pytest.raises(InputError, match="needs the heic extra"):
        load_pixels(path, 2, 3)


def test_copies_of_one_example_train_with_a_warning(tmp_path):
    assert "scores say nothing" in warnings(
        translation(tiny.write_table(tmp_path / "a.csv", PAIRS[:1] * 30, ("en", "de")))
    )


def segments(side, rows=PAIRS):
    return [f'<seg id="{n}"> {pair[side]} </seg>' for n, pair in enumerate(rows)]


def memory(folder):
    unit = '<tu><tuv xml:lang="EN-US"><seg><bpt>&lt;b&gt;</bpt>{}</seg></tuv>'
    unit += '<tuv lang="de"><seg><hi>{}</hi></seg></tuv></tu>'
    return write(folder / "a.tmx", ["<tmx><header/><body>", *(unit.format(*pair) for pair in PAIRS), "</body></tmx>"])


def wmt_sgml(folder):
    write(folder / "newstest2014-ende-ref.de.sgm", ["<refset>", "<doc sysid=ref>", "<p>", *segments(1)])
    return write(folder / "newstest2014-ende-src.en.sgm", ["<srcset>", *segments(0), "</srcset>"])


def wmt_xml(folder):
    sides = ['<src lang="en"><p>', *segments(0), '</p></src><ref lang="de"><p>', *segments(1), "</p></ref>"]
    return write(
        folder / "wmttest2022.en-de.xml", ["<dataset><collection><doc>", *sides, "</doc></collection></dataset>"]
    )


@pytest.mark.parametrize("layout", [memory, wmt_sgml, wmt_xml])
def test_sentence_pairs_in_markup(trained, tmp_path, layout):
    path = layout(tmp_path)
    assert content(translation(path)) == sorted(PAIRS)
    plain, found = (
        [
            own["translation"]
            for own in triptych("predict", trained("translation"), p, "--json", "--beam_size=1").objects
        ]
        for p in (write(tmp_path / "plain" / "a.txt", [source for source, _ in PAIRS]), path)
    )
    assert found == plain


def test_iwslt_as_it_is_shipped(tmp_path):
    tmp_path = tmp_path / "en-de"
    for side, language_code in enumerate(("en", "de")):
        write(tmp_path / f"train.tags.en-de.{language_code}", ["<url>x</url>", *(pair[side] for pair in PAIRS[:20])])
        for name, rows in {"dev2010": PAIRS[20:24], "tst2010": PAIRS[24:27], "tst2011": PAIRS[27:]}.items():
            write(tmp_path / f"IWSLT17.TED.{name}.en-de.{language_code}.xml", ["<mteval>", *segments(side, rows)])
    write(tmp_path / "train.de", ["eins"])
    found = [content(translation(tmp_path.parent), split) for split in ("train", "validation", "test")]
    assert found == [sorted(PAIRS[:20]), sorted(PAIRS[20:24]), sorted(PAIRS[24:])]


def running_text(data):
    return "".join(data.corpus.stream("input"))


def test_a_line_of_any_length_is_running_text_or_one_json_value(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_CHARACTERS", 500)
    words = " ".join(tiny.counting().split())
    assert running_text(language(write(tmp_path / "text8", [words, "the end"]))) == f"{words}\nthe end"
    FRAME.to_json(tmp_path / "a.json")
    assert content(documents(tmp_path / "a.json")) == sorted(ROWS)


def test_a_tree_of_source_code_is_read_whole(tmp_path):
    names = ["README.md", "setup.py", "src/a.c", "tests/test_a.py", "train.py"]
    files = [write(tmp_path / name, [f"\tx{name}{n} =  {n}" for n in range(150)]) for name in names]
    shutil.copy(sys.executable, tmp_path / "src" / "a.so")
    data = language(tmp_path)
    assert running_text(data) == "".join(file.read_text().strip() for file in files)
    assert (data.summary["carved"], data.summary["passed_over"]) == (["validation", "test"], 1)


@pytest.mark.parametrize(("tokens", "count"), [("characters", len), ("bytes", lambda words: len(words.encode()))])
def test_a_token_for_each_character_or_byte(tmp_path, tokens, count):
    data = language(write(tmp_path / "a.txt", [tiny.counting().replace("five", "fünf <s>")]), tokens=tokens)
    tokenizer, known, unseen = tokenizer_from_json(data.tokenizer.to_json()), " fünf <s>\n\nsix", "東京 e\u0301"
    assert len(tokenizer.encode([known])[0]) == count(known)
    assert tokenizer.decode(tokenizer.encode([known, unseen])) == [known, unseen]
