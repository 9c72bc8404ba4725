"""Data that could be read in a wrong way without any error."""

import json

import numpy as np
import pytest
import sacrebleu
from PIL import Image

from tests.support import tiny
from tests.support.reading import content, documents, images, language, layout, translation, warnings
from tests.tasks.test_document_data import PLAIN, write_jsonl, write_lines
from tests.tasks.test_translation_data import write_sides
from triptych import InputError
from triptych.tasks.images.config import VisionTransformerConfig
from triptych.tasks.images.predictor import ImagePredictor
from triptych.tasks.translation.scorer import score_translations

TEXTS = [text for text, _ in PLAIN]
PAIRS = tiny.pairs(30)


def labelled(labels):
    return [(text, labels[number % len(labels)]) for number, text in enumerate(TEXTS)]


def write_classes(folder, rows):
    for number, (text, label) in enumerate(rows):
        (folder / label).mkdir(parents=True, exist_ok=True)
        (folder / label / f"{number}.txt").write_text(text, encoding="utf-8")


@pytest.mark.parametrize(
    "spell",
    [
        list,
        lambda vector: list(map(bool, vector)),
        lambda vector: list(map(float, vector)),
        lambda vector: ["yes" if value else "no" for value in vector],
        str,
        lambda vector: str(np.array(vector, float)),
        lambda vector: ";".join(map(str, vector)),
    ],
)
@pytest.mark.parametrize(("width", "marked"), [(3, [[0], [1], [2]]), (2, [[0], [1]]), (4, [[0, 2], [1], []])])
def test_a_label_vector_has_a_class_for_each_place(tmp_path, spell, width, marked):
    vectors = [spell([int(place in places) for place in range(width)]) for places in marked]
    data = documents(write_jsonl(tmp_path / "a.jsonl", labelled(vectors)))
    assert content(data) == sorted(labelled([";".join(map(str, places)) for places in marked]))
    assert (data.summary["labels"], data.summary["multilabel"]) == (list(range(width)), width == 4)


def test_lists_of_class_numbers_are_not_vectors(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", labelled([[0], [0, 1], [1]]))
    assert content(documents(path)) == sorted(labelled(["0", "0;1", "1"]))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[0.9, 0.1], [0.1, 0.9]], "only 0 and 1"),
        ([[1, -1, -1], [-1, 1, -1]], "only 0 and 1"),
        ([[0, 1, 2], [2, 0, 1]], "every example has the labels"),
        ([[1, -1], [-1, 1]], "only 0 and 1"),
        ([[1, 0, None], [None, 1, 0]], "only 0 and 1"),
        ([[1, 0, 0], [0, 1, 0], [0, 1]], "line 3: its label is not a vector of 3"),
    ],
)
def test_other_vectors_are_refused(tmp_path, labels, message):
    with pytest.raises(InputError, match=message):
        documents(write_jsonl(tmp_path / "a.jsonl", labelled(labels))).prepare_data()


@pytest.mark.parametrize("form", ["0.{}", "-3,{}", "{}e-3", "${}.5"])
def test_real_targets_are_classes_only_on_request(tmp_path, form):
    rows = [(f"{text} {copy}", form.format(n + 11)) for n, text in enumerate(TEXTS[:12]) for copy in range(3)]
    path = tiny.write_table(tmp_path / "a.csv", rows)
    assert documents(path).description.classes.scale
    assert content(documents(path, literal_labels=True)) == sorted(rows)


@pytest.mark.parametrize("form", ["{}", "{}.0", "1.2.{}"])
def test_whole_numbers_and_codes_stay_classes(tmp_path, form):
    rows = [(f"{text} {copy}", form.format(n)) for n, text in enumerate(TEXTS[:15]) for copy in range(3)]
    assert content(documents(tiny.write_table(tmp_path / "a.csv", rows))) == sorted(rows)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("news-bydate-train", "news-bydate-test"),
        ("TrainData", "TestData"),
        ("trainset", "holdout"),
        ("train2017", "test2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train", "Testing images"),
    ],
)
def test_split_folders_are_not_classes(tmp_path, train, test):
    write_classes(tmp_path / train, PLAIN[:24])
    write_classes(tmp_path / test, PLAIN[24:])
    write_classes(tmp_path, [("A spare text.", "single_prediction")])
    data = documents(tmp_path)
    assert (content(data, "test"), content(data)) == (sorted(PLAIN[24:]), sorted(PLAIN))
    assert data.summary["passed_over"] == 1


def test_split_folders_that_cannot_be_read_as_splits_are_refused(tmp_path):
    write_classes(tmp_path / "flat", labelled(["train", "test1"]))
    with pytest.raises(InputError, match="nor a folder per class"):
        documents(tmp_path / "flat").prepare_data()
    for name in ("lernen", "test_set"):
        write_classes(tmp_path / "odd" / name, PLAIN)
    with pytest.raises(InputError, match="'test_set' could be splits or classes"):
        documents(tmp_path / "odd").prepare_data()


def test_a_class_may_hold_a_splits_word(tmp_path):
    write_classes(tmp_path, rows := labelled(["train_station", "test_tube", "dev"]))
    assert content(documents(tmp_path)) == sorted(rows)


def test_a_class_without_test_examples_is_pointed_out_and_can_be_left_out(tmp_path):
    write_classes(tmp_path / "train", [*PLAIN[:24], *((f"Spare {n}.", "spare") for n in range(4))])
    write_classes(tmp_path / "test", PLAIN[24:])
    assert "--data.exclude_classes spare." in warnings(documents(tmp_path))
    data = documents(tmp_path, exclude_classes="spare")
    assert (content(data), data.summary["passed_over"]) == (sorted(PLAIN), 4)
    with pytest.raises(InputError, match="names 'spar', and the classes are"):
        documents(tmp_path, exclude_classes="spar").prepare_data()


def test_markdown_is_text_and_every_other_file_is_counted(tmp_path):
    for number, text in enumerate(TEXTS):
        (tmp_path / f"{number}.{'md' if number else 'txt'}").write_text(text, encoding="utf-8")
    for name in ("README.md", "prepare.py"):
        (tmp_path / name).write_text("Not data.")
    data = language(tmp_path)
    assert [text for text, _ in content(data)] == sorted(TEXTS)
    assert data.summary["passed_over_files"] == [str(tmp_path / "README.md"), str(tmp_path / "prepare.py")]
    (tmp_path / "0.txt").unlink()
    assert [text for text, _ in content(language(tmp_path))] == sorted(TEXTS[1:])


def test_images_that_no_row_names_and_unused_sides_are_counted(tmp_path):
    files = sorted(tiny.write_images(tmp_path / "photos", 6).glob("*/*"))
    rows = [(file.relative_to(tmp_path / "photos"), file.parent.name) for file in files[2:]]
    tiny.write_table(tmp_path / "photos" / "labels.csv", rows, ["path", "label"])
    assert "2 files are not read" in warnings(images(tmp_path / "photos"))
    (tmp_path / "corpus").mkdir()
    write_sides(tmp_path / "corpus", ["a.en", "a.de", "a.fr"], [(*pair, "oui") for pair in PAIRS])
    assert translation(tmp_path / "corpus", source_lang="en", target_lang="de").summary["passed_over"] == 1


def own_test_references(data):
    return [example.references for example in data.examples(data.corpus.splits["test"])]


@pytest.mark.parametrize("names", [("de", "de1"), ("de", "de.1"), ("de.ref0", "de.ref1"), ("ref0", "ref1")])
def test_further_references_stay_with_the_prepared_data(tmp_path, names):
    write_sides(tmp_path, ["train.en", "train.de"], PAIRS)
    write_sides(tmp_path, [f"test.{side}" for side in ("en", *names)], [("a", "b", ""), ("c", "d", "e")])
    assert own_test_references(translation(tmp_path)) == [["b"], ["d", "e"]]


def test_further_references_in_tables(tmp_path):
    rows = [(source, target, f"{target} auch") for source, target in PAIRS]
    columns = translation(tiny.write_table(tmp_path / "a.csv", rows, ["en", "de1", "de2"]))
    records = [json.dumps({"source": source, "references": references}) for source, *references in rows]
    found = own_test_references(columns)
    assert found == own_test_references(translation(write_lines(tmp_path / "a.jsonl", records)))
    assert {second.removeprefix(first) for first, second in found} == {" auch"}


def test_several_references_score_as_in_sacrebleu():
    given = ["the room is free today", "we are closed on Sunday"]
    first, second = ["that room can be had", "we are closed on Monday"], ["the room is free now", None]
    scores = score_translations(given, [[first[0], second[0]], first[1]], "13a", resamples=10).metrics
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(given, [first, second]).score)
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(given, [first, second]).score)


def test_a_corpus_markup_is_no_sentence_pair(tmp_path):
    bold = ("<b>Save</b>", "<b>Sichern</b>")
    tagged = [('<doc id="1">',) * 2, ("<title>A</title>", "<title>B</title>"), ("<seg>a &amp; b</seg>", "<seg>c</seg>")]
    data = translation(write_sides(tmp_path, ["train.en", "train.de"], [bold, *tagged, *PAIRS, ("</doc>",) * 2]))
    assert content(data) == sorted([bold, ("a & b", "c"), *PAIRS])
    assert "lines of markup left out" in layout(data)
    assert "pairs that look like markup" in layout(data)


@pytest.mark.parametrize(
    "rows",
    [
        [('"Closed."', "Zu."), ('Say "no".', "Sag nein.")],
        [('"Closed. Sorry.', 'Zu. Leider."')],
        [("Closed.", '"Zu.'), ('Sorry."', "Leider.")],
    ],
)
def test_a_tsv_file_that_does_not_quote_keeps_its_marks(tmp_path, rows):
    path = write_lines(tmp_path / "a.tsv", map("\t".join, [("en", "de"), *rows, *PAIRS]))
    assert content(translation(path)) == sorted([*rows, *PAIRS])


def test_deep_images_share_one_range_in_training_and_prediction(tmp_path):
    frames = np.random.default_rng(0).integers(0, 500, (12, 8, 8), dtype=np.uint16)
    frames[0, 0, 0] = 1020
    for number, frame in enumerate(frames):
        (tmp_path / "ab"[number // 6]).mkdir(exist_ok=True)
        Image.fromarray(frame).save(tmp_path / "ab"[number // 6] / f"{number:02}.png")
    data = images(tmp_path)
    expected = (frames[:, None] / 4).round()
    assert np.array_equal([example.input for example in data.examples(np.arange(12))], expected)
    assert np.array_equal([example.input for example in data.reader(data.description).read("train")], expected)
    by_type = images(tmp_path, fit_value_range=False)
    assert np.array_equal([e.input for e in by_type.examples(np.arange(12))], (frames[:, None] / 257).round())
    config = VisionTransformerConfig()
    predictor = ImagePredictor(
        data.spec, ImagePredictor.network_type(config, data.description), config, data.description
    )
    assert np.array_equal(predictor.encode([tmp_path / "b" / "11.png"])[0], expected[11])
