import json

import pytest

from tests.support import tiny
from tests.support.reading import content, translation, warnings
from triptych import InputError

PAIRS = [*tiny.pairs(30), ('"Stop, he said', '"Halt", sagte er'), ("a, b", "a, b")]
BACKWARDS = sorted((german, english) for english, german in PAIRS)


def write_sides(folder, names, pairs=PAIRS, end="\n", encoding="utf-8"):
    for name, side in zip(names, zip(*pairs, strict=True), strict=True):
        (folder / name).write_bytes("".join(line + end for line in side).encode(encoding))
    return folder


@pytest.mark.parametrize(
    ("names", "path"),
    [
        (["train.en", "train.de"], "."),
        (["train.en", "train.de"], "train"),
        (["train.en", "train.de"], "train.de"),
        (["news.de-en.en", "news.de-en.de"], "."),
        (["train.en.txt", "train.de.txt"], "."),
        (["english.txt", "german.txt"], "."),
    ],
)
def test_two_aligned_files(tmp_path, names, path):
    write_sides(tmp_path, names, end="\r\n", encoding="utf-8-sig")
    assert content(translation(tmp_path / path, source_lang="en", target_lang="de")) == sorted(PAIRS)
    assert content(translation(tmp_path / path, source_lang="de")) == BACKWARDS


def test_odd_line_separators_shift_no_side(tmp_path):
    write_sides(tmp_path, ["train.en", "train.de"], [("a\u2028b\rc\td", "x"), *PAIRS])
    assert content(translation(tmp_path)) == sorted([("a b c d", "x"), *PAIRS])


def test_unequal_sides_are_refused_even_when_skipping(tmp_path):
    write_sides(tmp_path, ["train.en", "train.de"])
    (tmp_path / "train.de").write_text("eins\nzwei\n")
    with pytest.raises(InputError, match=r"train.en has 32 lines and .*train.de has 2"):
        translation(tmp_path, skip_bad=True).prepare_data()


def test_an_empty_side_is_named(tmp_path):
    write_sides(tmp_path, ["train.en", "train.de"], [PAIRS[0], ("lonely", ""), *PAIRS[1:]])
    with pytest.raises(InputError, match="line 2: its target is empty"):
        translation(tmp_path).prepare_data()


@pytest.mark.parametrize("header", [None, ("en", "de"), ("English", "German"), ("Source", "Target")])
@pytest.mark.parametrize("languages", [{}, {"source_lang": "en", "target_lang": "de"}])
def test_a_table_with_or_without_a_header(tmp_path, header, languages):
    path = tiny.write_table(tmp_path / "pairs.csv", PAIRS, header, delimiter=";")
    assert content(translation(path, **languages)) == sorted(PAIRS)


def test_a_header_says_which_side_is_which(tmp_path):
    path = tiny.write_table(tmp_path / "pairs.csv", [(i, *pair) for i, pair in enumerate(PAIRS)], ("id", "en", "de"))
    assert content(translation(path)) == sorted(PAIRS)
    assert content(translation(path, source_lang="de", target_lang="en")) == BACKWARDS
    with pytest.raises(InputError, match="no side 'fr'"):
        translation(path, target_lang="fr").prepare_data()


def test_tatoebas_third_column_is_ignored(tmp_path):
    lines = [f"{english}\t{german}\tCC-BY 2.0 Attribution: #{i}\n" for i, (english, german) in enumerate(PAIRS)]
    (tmp_path / "deu.txt").write_text("".join(lines), encoding="utf-8")
    data = translation(tmp_path / "deu.txt")
    assert content(data) == sorted(PAIRS)
    assert data.summary["ignored_columns"] == ["column 3"]


def test_tatoebas_pairs_with_ids(tmp_path):
    rows = [(i, english, i + 100, german) for i, (english, german) in enumerate(PAIRS)]
    assert content(translation(tiny.write_table(tmp_path / "pairs.tsv", rows, None, delimiter="\t"))) == sorted(PAIRS)


def test_languages_do_not_silently_relabel_unnamed_columns(tmp_path):
    rows = [(f"Dog {i} runs.", f"犬{i}が浜辺を走っています。") for i in range(20)]
    path = tiny.write_table(tmp_path / "pairs.tsv", rows, None, delimiter="\t")
    with pytest.raises(InputError, match=r"the other way round: set --data.source_column 2"):
        translation(path, source_lang="ja", target_lang="en").prepare_data()
    assert content(translation(path, source_lang="ja", source_column=2)) == sorted(row[::-1] for row in rows)
    assert translation(path, source_lang="fr").summary["columns"] == {"source": ["column 1"], "target": ["column 2"]}


def test_a_table_of_something_else_is_refused(tmp_path):
    rows = [(i, text, text, label, "May") for i, (text, label) in enumerate(tiny.documents(20))]
    with pytest.raises(InputError, match="does not look like sentence pairs"):
        translation(
            tiny.write_table(tmp_path / "a.csv", rows, ["No.", "Subject", "Body", "Kind", "Month"])
        ).prepare_data()


def test_a_direction_that_the_columns_order_decides_is_announced(tmp_path):
    data = translation(tiny.write_table(tmp_path / "pairs.csv", BACKWARDS, ("de", "en")))
    assert content(data) == BACKWARDS
    assert (data.summary["source_lang"], data.summary["target_lang"]) == ("de", "en")


def test_the_hubs_translation_records(tmp_path):
    lines = [json.dumps({"translation": {"de": german, "en": english}}) + "\n" for english, german in PAIRS]
    (tmp_path / "train.jsonl").write_text("".join(lines))
    assert content(translation(tmp_path)) == sorted(PAIRS)
    assert content(translation(tmp_path, source_lang="de", target_lang="en")) == BACKWARDS


def test_a_japanese_target_gets_a_fitting_bleu_tokenizer(tmp_path):
    write_sides(
        tmp_path, ["train.en", "train.ja"], [(f"Dog {i} runs.", f"犬{i}が浜辺を走っています。") for i in range(20)]
    )
    assert translation(tmp_path).description.bleu_tokenizer == "char"


def test_overlong_pairs_are_left_out_of_training_with_a_warning(tmp_path):
    write_sides(tmp_path, ["train.en", "train.de"], [*PAIRS, ("one " * 80, "eins")])
    for split in ("dev", "test"):
        write_sides(tmp_path, [f"{split}.en", f"{split}.de"], [(split, split)])
    data = translation(tmp_path, max_length=40)
    assert len(data.plan.rows) == len(PAIRS)
    assert "line 33: 1 are left out of training" in warnings(data)
