import csv
import io
import json
import shutil
import subprocess
import sys
from datetime import datetime

import openpyxl
import pyarrow
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from tests.support import tiny
from tests.support.commands import ROOT, refusal, triptych
from triptych import InputError, load

TEXTS = ["rain and snow", "", "=cmd|' /C calc'!A0 bread soup", "a goal\u2028for the team"]
LABELS = ["weather", None, "food", "sport"]


def rows_of(text, **dialect):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff")), **dialect))


def test_lines_keep_their_order_and_count(trained, tmp_path):
    run, given = trained("documents"), "\r\n".join(TEXTS)
    assert [result["label"] for result in triptych("predict", run, "--json", stdin=given).objects] == LABELS
    (tmp_path / "in.txt").write_bytes(given.encode("utf-16"))
    lines = triptych("predict", run, tmp_path / "in.txt").out.split("\n")[:-1]
    assert [line.split("\t")[0] or None for line in lines] == LABELS
    assert triptych("predict", run, stdin="").out == ""


def test_the_kind_of_white_space_changes_no_result(trained):
    results = load(trained("documents"))(
        [f"rain{space}and{space}soup" for space in (" ", "\xa0", "\n", " \t")], batch_size=1
    )
    assert results == results[:1] * 4


def test_n_lines_translate_to_n_lines(trained):
    lines = triptych("predict", trained("translation"), stdin="one two\n\n  \nthree\u2028</s>\n\n").out.split("\n")[:-1]
    assert [bool(line) for line in lines] == [True, False, False, True, False]


@pytest.mark.parametrize(
    ("task", "answer", "number"), [("translation", "translation", "score"), ("documents", "label", "probability")]
)
def test_the_batch_size_never_changes_a_result(trained, task, answer, number):
    model, texts = load(trained(task)), [text for text, _ in tiny.pairs(20) + tiny.documents(20)]
    alone = model(texts, batch_size=1)
    for batch_size in (2, 7, 64):
        together = model(texts, batch_size=batch_size)
        assert [result[answer] for result in together] == [result[answer] for result in alone]
        assert [result[number] for result in together] == pytest.approx([result[number] for result in alone], abs=1e-5)


def test_n_best_scores_are_the_models_log_probabilities(trained):
    run = trained("translation")
    (result,) = triptych("predict", run, "--json", "--n_best", 3, "--length_penalty", 0, stdin="one two six").objects
    scores = [entry["score"] for entry in result["n_best"]]
    assert scores == sorted(set(scores), reverse=True)
    assert len(scores) == 3
    model = load(run)
    ((loss, _),) = model.losses(model.encode(["one two six"]), model.encode([result["translation"]]))
    assert result["score"] == pytest.approx(-loss, abs=1e-4)
    assert len(triptych("predict", run, "--max_length", 2, stdin="one two six four").out.split()) <= 2
    words = triptych("predict", run, "--no_repeat_ngram", 1, stdin="one one one one").out.split()
    assert words.count("eins") == 1


def test_an_overlong_source_is_cut_with_a_warning(trained):
    outcome = triptych("predict", trained("translation"), "--beam_size", 1, stdin="one\n" + "two " * 300)
    assert "Input 2 has 300 tokens and is cut" in outcome.err


def test_top_k_probabilities_are_calibrated(trained):
    model = load(trained("documents"))
    (result,) = model(["soup and rain"], top_k=9)
    expected = (model.logits(model.encode(["soup and rain"]))[0] / model.temperature).softmax(0)
    assert {entry["label"]: entry["probability"] for entry in result["top_k"]} == pytest.approx(
        dict(zip(tiny.TOPICS, expected.tolist(), strict=True))
    )
    assert model.temperature != 1


def test_a_long_document_can_be_classified_whole(trained):
    run, halves = trained("documents"), ["soup " * 1000, "rain " * 1000, "snow " * 1000]
    cut = triptych("predict", run, "--json", stdin="".join(halves))
    assert (cut.objects[0]["label"], "--long_documents windows" in cut.err) == ("food", True)
    model = load(run)
    assert_close(model.embed(["".join(halves)], long_documents="windows")[0], model.embed(halves).mean(0))


def test_a_table_comes_back_with_its_columns_and_safe_cells(trained, tmp_path):
    rows = [(f"00{i}", text, f"-{i}.5", "kept") for i, text in enumerate(TEXTS)]
    header = ["Id", "TEXT", "amount", "probability"]
    path = tiny.write_table(tmp_path / "in.csv", [*rows[:2], [], *rows[2:]], header, delimiter=";")
    back = rows_of(triptych("predict", trained("documents"), path).out, delimiter=";")
    assert list(back[0]) == [*header, "new_prediction", "new_probability"]
    assert [row["new_prediction"] for row in back] == ["weather", "", "", "food", "sport"]
    assert [back[3][name] for name in header] == ["002", f"'{TEXTS[2]}", "-2.5", "kept"]

    triptych("predict", trained("documents"), path, "--output", tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[5]
    assert [(cell.value, cell.data_type) for cell in cells[:3]] == [("002", "s"), (TEXTS[2], "s"), (-2.5, "n")]
    assert cells[5].data_type == "n"


def test_a_workbook_keeps_its_types(trained, tmp_path):
    workbook, row = openpyxl.Workbook(), ["rain", 7, datetime(2024, 5, 1), "12"]
    for cells in (["Title"], ["Body", "n", "when", "code"], row):
        workbook.active.append(cells)
    workbook.save(tmp_path / "in.xlsx")
    for name in ("out.xlsx", "out.parquet", "out.jsonl"):
        triptych("predict", trained("documents"), tmp_path / "in.xlsx", "-o", tmp_path / name)
    assert list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.values)[1][:5] == (*row, "weather")
    assert list(pq.read_table(tmp_path / "out.parquet").to_pylist()[0].values())[:5] == [*row, "weather"]
    assert json.loads((tmp_path / "out.jsonl").read_bytes())["row"]["n"] == 7


def test_joined_columns_and_several_numeric_labels(configs, tmp_path):
    def labels(text):
        return [number for number, words in enumerate(tiny.TOPICS.values()) if set(words.split()) & set(text.split())]

    texts = [text for text, _ in tiny.documents(150)]
    rows = [{"subject": a, "body": b, "tags": labels(f"{a} {b}")} for a, b in zip(texts, sorted(texts), strict=True)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ("--data.path", tmp_path / "a.jsonl", "--data.text_column", "subject,body", "--trainer.max_epochs", 8)
    assert "test/micro_f1" in triptych("train", "-c", configs["documents"], "--run_dir", tmp_path / "run", *flags).out
    path = tiny.write_table(tmp_path / "in.csv", [("the rain storm", "a soup bread")], ["BODY", "Subject"])
    (result,) = triptych("predict", tmp_path / "run", path, "--json").objects
    assert sorted(result["labels"]) == [0, 2]
    same = load(tmp_path / "run")(
        ["a soup bread\nthe rain storm", {"body": "the rain storm", "subject": "a soup bread"}]
    )
    assert [other["probabilities"] for other in same] == [pytest.approx(result["probabilities"])] * 2
    assert "no column 'subject'" in refusal("predict", tmp_path / "run", tiny.write_table(path, [["rain"]], ["body"]))
    assert (
        triptych("evaluate", tmp_path / "run", "--json").objects[0]["baselines"]["tfidf_linear"]["test/micro_f1"] > 0.8
    )


def test_images_from_files_folders_tables_and_python(trained, tmp_path):
    run, files = trained("images"), sorted(tiny.write_images(tmp_path / "new", 2, 100).glob("*/*"))
    expected = [file.parent.name for file in files]
    table = tiny.write_table(tmp_path / "in.csv", [[file.relative_to(tmp_path)] for file in files], ["path"])
    for arguments, given in [(files, ""), ([tmp_path / "new"], ""), ([table], ""), ([], "\n".join(map(str, files)))]:
        assert [
            result["label"] for result in triptych("predict", run, *arguments, "--json", stdin=given).objects
        ] == expected
    model = load(run)
    results = model([files[0], str(files[0]), Image.open(files[0]), files[0].read_bytes()], batch_size=1)
    assert results == results[:1] * 4
    assert model.embed(files).shape == (6, 32)
    files[1].write_bytes(b"broken")
    assert "in.csv, line 3" in refusal("predict", run, table, "-o", tmp_path / "out.csv")
    assert not list(tmp_path.glob("*out.csv*"))
    skipping = triptych("predict", run, table, "--json", "--skip_bad")
    assert [result["label"] for result in skipping.objects] == [expected[0], None, *expected[2:]]
    assert "in.csv, line 3" in skipping.err


def test_a_folder_of_documents_is_one_result_a_file(trained, tmp_path):
    for name, text in {"a.txt": "rain\nsnow", "b.txt": "soup\n\nbread"}.items():
        (tmp_path / name).write_text(text)
    results = triptych("predict", trained("documents"), tmp_path, "--json").objects
    assert [(result["path"][-5:], result["label"]) for result in results] == [("a.txt", "weather"), ("b.txt", "food")]
    assert load(trained("documents"))([tmp_path / "b.txt"])[0]["probability"] == pytest.approx(
        results[1]["probability"]
    )


@pytest.mark.parametrize("header", [None, ["id", "English"], ["id", "text"]])
def test_a_table_of_sentences(trained, tmp_path, header):
    rows = [[str(i), text][not header :] for i, text in enumerate(["one two", "six"])]
    back = rows_of(triptych("predict", trained("translation"), tiny.write_table(tmp_path / "in.csv", rows, header)).out)
    assert [row["translation"] for row in back] == [
        r["translation"] for r in load(trained("translation"))(["one two", "six"])
    ]


def test_results_stream_before_the_input_ends(trained):
    def endless():
        for count in range(1000):
            assert count < 100, "It has read far ahead."
            yield "rain"

    assert next(load(trained("documents")).stream(endless(), batch_size=4))["label"] == "weather"


def test_mistakes_get_one_line(trained, tmp_path):
    run, path = trained("documents"), tiny.write_table(tmp_path / "in.csv", [["rain", 1]], ["Opinion", "n"])
    assert "'Opinion' and 'n': choose one with --column" in refusal("predict", run, path)
    assert "is also an input" in refusal("predict", run, path, "--column", "opinion", "-o", path)
    assert "pipe it to standard input" in refusal("predict", run, "A sentence. " * 50)
    assert "--beam_size does not apply" in refusal("predict", run, "--beam_size", 2)
    assert "line 1 is not utf-8" in refusal("predict", run, stdin=b"caf\xe9")
    assert "--output can write" in refusal("predict", run, "-o", tmp_path / "out.json")
    for not_a_list in ("rain", {"text": "rain"}, pyarrow.table({"text": ["rain"]}).to_pandas()):
        with pytest.raises(InputError, match="Give a list"):
            load(run)(not_a_list)
    with pytest.raises(InputError, match="topk does not apply"):
        load(run)(["rain"], topk=2)


def test_a_moved_run_loads_without_lightning_or_wandb(trained, tmp_path):
    run = shutil.copytree(trained("translation"), tmp_path / "moved")
    script = "import sys, triptych; print(triptych.load(sys.argv[1])(['one'])[0]['translation'], *sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", script, run], cwd=ROOT / "src", text=True).split()
    assert words[0] == load(run)(["one"])[0]["translation"].split()[0]
    assert not {"lightning", "pytorch_lightning", "wandb"} & set(words)


def test_loading_leaves_the_callers_random_state_alone(trained):
    run = trained("images")
    before = torch.get_rng_state()
    load(run, "cpu")
    assert torch.equal(torch.get_rng_state(), before)


def test_a_long_document_can_be_read_from_both_ends(configs, tmp_path):
    flags = ("--data.max_length", 8, "--data.long_documents", "ends", "--trainer.max_steps", 2)
    triptych("train", "-c", configs["documents"], "--run_dir", tmp_path, *flags)
    model = load(tmp_path)
    whole, ends = "rain snow" + " the" * 9 + " a goal of the team race", "rain snow a goal of the team race"
    assert len(model.encode([ends])[0]) == 8
    assert model([whole]) == model([ends]) != model([whole], long_documents="truncate")
