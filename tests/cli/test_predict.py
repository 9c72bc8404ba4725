import csv
import io
import itertools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import datetime
from unittest import mock

import openpyxl
import pyarrow
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from tests.support import tiny
from tests.support.commands import ROOT, options_in_help, refusal, triptych
from triptych import InputError, load
from triptych.cli import main
from triptych.data.tokenizer import Tokenizer

TEXTS = ["rain and snow", "", "=cmd|' /C calc'!A0 bread soup", "a goal\u2028for the team"]
LABELS = ["weather", None, "food", "sport"]

posix = pytest.mark.skipif(sys.platform != "linux", reason="uses links, terminals and any bytes in a file name")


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
    for option in ("top_k", "skip_bad"):
        with pytest.raises(InputError, match="does not apply to embed"):
            model.embed(files, **{option: 1})
    files[1].write_bytes(b"broken")
    assert "in.csv, line 3" in refusal("predict", run, table, "-o", tmp_path / "out.csv")
    assert not list(tmp_path.glob("*out.csv*"))
    skipping = triptych("predict", run, table, "--json", "--skip_bad")
    assert [result["label"] for result in skipping.objects] == [expected[0], None, *expected[2:]]
    assert "in.csv, line 3" in skipping.err


def test_averaging_flips_gives_the_mean_of_both_sides_logits(trained):
    model = load(trained("images"), "cpu")
    size = model.description.image.size
    pixels = torch.randint(255, (3, size, size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    sides = [pixels.numpy(), pixels.flip(-1).numpy()]
    plain = model.logits(sides)
    assert not torch.allclose(*plain, atol=1e-3)
    assert_close(model.logits(sides, average_flips=True), plain.mean(0).expand(2, -1))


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


def test_a_moved_run_loads_without_the_libraries_of_training(trained, tmp_path):
    run = shutil.copytree(trained("translation"), tmp_path / "moved")
    script = "import sys, triptych; print(triptych.load(sys.argv[1])(['one'])[0]['translation'], *sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", script, run], cwd=ROOT / "src", text=True).split()
    assert words[0] == load(run)(["one"])[0]["translation"].split()[0]
    assert not {"lightning", "pytorch_lightning", "wandb", "scipy", "pyarrow"} & set(words)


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


def test_a_paragraph_is_translated_sentence_by_sentence(trained):
    model, parts = load(trained("translation")), ["One two six.", "Four five!", "Three one."]
    (joined, blank), alone = model([" ".join(parts), " "], n_best=2), model(parts, n_best=2)
    assert joined["translation"] == " ".join(result["translation"] for result in alone)
    totals = sorted(
        (sum(e["score"] for e in c) for c in itertools.product(*(r["n_best"] for r in alone))), reverse=True
    )
    assert [3 * entry["score"] for entry in joined["n_best"]] == pytest.approx(totals[:2], abs=1e-4)
    assert blank == {"translation": "", "score": None, "n_best": []}
    ((whole, _), *_), *_ = model.search(model.encode([" ".join(parts)]), model.config.search)
    assert model([" ".join(parts)], whole_lines=True)[0]["translation"] == whole != joined["translation"]


@pytest.mark.parametrize("mode", ["truncate", "ends", "windows"])
def test_a_huge_document_gives_the_same_vector_from_the_part_that_is_needed(trained, mode):
    model, text = load(trained("documents")), " ".join(text for text, _ in tiny.documents(90) * 12)
    model.description = replace(model.description, max_length=40)
    expected = model.features(model.tokenizer.encode([text]), long_documents=mode)
    with mock.patch.object(Tokenizer, "encode", autospec=True, side_effect=Tokenizer.encode) as encode:
        assert torch.equal(model.embed([text], long_documents=mode), expected)
    assert (max(len(call.args[1][0]) for call in encode.call_args_list) < len(text) / 4) == (mode != "windows")


@pytest.mark.parametrize("task", ["documents", "translation", "language_model"])
def test_attention_on_a_huge_text_is_that_on_all_its_tokens(trained, task):
    model, text = load(trained(task)), " ".join(text for text, _ in tiny.pairs(150) * 30)
    short = model.subject(text)
    with mock.patch.object(Tokenizer, "shorten", lambda _, text, head=0, tail=0: text):
        whole = model.subject(text)
    assert short.axes == whole.axes
    assert all(map(torch.equal, short.inputs, whole.inputs))


def cells_written(run, source, output):
    triptych("predict", run, source, "-o", output)
    return list(openpyxl.load_workbook(output).active.iter_rows(min_row=2))


def test_a_number_comes_back_as_it_was_typed(trained, tmp_path):
    typed = ["2.50", "3.000", "1.0", "-0", "1e3", "2.5", "-30", "4006381333931"]
    path = tiny.write_table(tmp_path / "in.csv", [("rain", text) for text in typed], ["text", "code"])
    cells = [row[1] for row in cells_written(trained("documents"), path, tmp_path / "out.xlsx")]
    assert [cell.value for cell in cells] == [*typed[:5], 2.5, -30, 4006381333931]
    assert cells[-1].number_format == "0"


def test_a_workbook_keeps_its_number_formats_and_ends_at_its_last_value(trained, tmp_path):
    run, workbook, path = trained("documents"), openpyxl.Workbook(), tmp_path / "in.xlsx"
    shown = [(501, "00000"), (0.25, "0.0%"), (datetime(2024, 5, 1), "dd.mm.yyyy")]
    for cells in (["text", "zip", "share", "day"], ["rain", *(value for value, _ in shown)], [], ["soup", 7]):
        workbook.active.append(cells)
    for cell, (_, number_format) in zip(workbook.active[2][1:], shown, strict=True):
        cell.number_format = number_format
    workbook.active["A5000"].number_format = "0%"
    workbook.save(path)
    first, _, last = cells_written(run, path, tmp_path / "out.xlsx")
    assert [(cell.value, cell.number_format) for cell in [*first[1:4], last[1]]] == [*shown, (7, "General")]
    assert [row["zip"] for row in rows_of(triptych("predict", run, path).out)] == ["00501", "", "7"]
    assert triptych("predict", run, path, "--json").objects[0]["row"]["share"] == 0.25


def test_characters_that_a_format_cannot_hold_are_replaced(trained, tmp_path):
    run, path = trained("documents"), tmp_path / "in.jsonl"
    path.write_text(json.dumps({"text": "rain\ufffe", "half": "a\ud83d", "list": ["\udc00"]}))
    (row,) = cells_written(run, path, tmp_path / "out.xlsx")
    assert [cell.value for cell in row[:3]] == ["rain\ufffd", "a\ufffd", '["\ufffd"]']
    triptych("predict", run, path, "-o", tmp_path / "out.parquet")
    assert list(pq.read_table(tmp_path / "out.parquet").to_pylist()[0].values())[1:3] == ["a\ufffd", ["\ufffd"]]


@posix
def test_a_file_name_that_is_not_utf8_is_spelt_out(trained, tmp_path):
    (folder := tmp_path / "docs").mkdir()
    (folder / os.fsdecode(b"caf\xe9.txt")).write_text("rain")
    ((name, *_),) = cells_written(trained("documents"), folder, tmp_path / "out.xlsx")
    triptych("predict", trained("documents"), folder, "-o", tmp_path / "out.parquet")
    assert [name.value] == pq.read_table(tmp_path / "out.parquet")["path"].to_pylist() == [rf"{folder}/caf\xe9.txt"]


@posix
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_terminal_gets_no_escape_codes(trained, tmp_path, flags):
    path = tiny.write_table(tmp_path / "in.csv", [("rain \x1b[31m \x9b2J", "")], ["text", "\x1b]0;title\x07"])
    screen, terminal = os.openpty()
    with os.fdopen(screen, "rb", buffering=0) as seen, os.fdopen(terminal, "w", encoding="utf-8") as out:
        with mock.patch("sys.stdout", out):
            main(["predict", str(trained("documents")), str(path), *flags])
        print("the end", file=out, flush=True)
        shown = ""
        while "the end" not in shown:
            shown += seen.read(4096).decode()
    assert "rain" in shown
    assert not set("\x1b\x9b\x07") & set(shown)
    assert "\x1b[31m" in triptych("predict", trained("documents"), path).out


@posix
def test_no_input_is_replaced_under_any_name(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained("documents"), "run")
    (tmp_path / "docs").mkdir()
    (text := tmp_path / "docs" / "1.txt").write_text("rain")
    tiny.picture("red").save("a.png")
    tiny.write_table(tmp_path / "images.csv", [["a.png"]], ["path"])
    (tmp_path / "images.txt").write_text("a.png")
    (tmp_path / "soft.txt").symlink_to(text)
    (tmp_path / "hard.txt").hardlink_to(text)
    (tmp_path / "weights.txt").symlink_to("run/model/model.safetensors")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for output in ("docs/1.txt", "soft.txt", "hard.txt"):
        assert "is also an input" in refusal("predict", "run", "docs", "-o", output)
    for listed in ("images.csv", "images.txt"):
        assert "is also an input" in refusal(
            "predict", trained("images"), listed, "--skip_bad", "--json", "-o", "a.png"
        )
    for output in ("weights.txt", "run/model/tokenizer.json", "run/metrics.csv"):
        assert "one of the model's files" in refusal("predict", "run", "docs", "--json", "-o", output)
    with text.open() as given, mock.patch("sys.stdin", given), pytest.raises(SystemExit):
        main(["predict", "run", "-o", "docs/1.txt"])
    assert "is also an input" in capsys.readouterr().err
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for _ in range(2):
        triptych("predict", "run", "docs", "-o", "run/labels.csv")


@posix
def test_an_output_may_be_a_device(trained, capfd):
    triptych("predict", trained("documents"), "-o", "/dev/stdout", stdin="rain")
    assert capfd.readouterr().out.startswith("weather\t")


# For each option, commands in which the part after | must change the outcome, or be refused if that part starts with !.
OPTION_CASES = {
    "--task": ["documents a.txt |! --task images"],
    "--device": ["documents a.txt |! --device nowhere"],
    "--batch_size": ["documents a.txt |! --batch_size 0"],
    "--long_documents": ["documents long.txt | --long_documents ends", "images a.png |! --long_documents ends"],
    "--beam_size": ["translation a.txt --n_best 2 |! --beam_size 1", "documents a.txt |! --beam_size 2"],
    "--length_penalty": [
        "translation a.txt --json --beam_size 1 | --length_penalty 2",
        "translation a.txt --beam_size 1 |! --length_penalty 2",
    ],
    "--no_repeat_ngram": ["translation a.txt | --no_repeat_ngram 1"],
    "--max_length": ["translation a.txt | --max_length 1", "translation a.txt |! --max_length 99999"],
    "--prefix": ["translation a.txt | --prefix six", "language_model a.txt |! --prefix six"],
    "--whole_lines": ["translation a.txt --json | --whole_lines", "documents a.txt |! --whole_lines"],
    "--output": ["documents a.txt | --output out.csv"],
    "--json": ["documents a.txt | --json", "documents a.txt -o out.txt | --json", "documents a.txt -o o.csv |! --json"],
    "--top_k": [
        "documents a.csv | --top_k 2",
        "language_model a.txt --temperature 9 --seed 0 | --top_k 1",
        "language_model a.txt --temperature 0 |! --top_k 2",
    ],
    "--n_best": ["translation a.txt | --n_best 1", "translation a.txt |! --n_best 99"],
    "--column": [
        "documents a.csv | --column other",
        "documents a.txt |! --column text",
        "images a.csv |! --column path,other",
    ],
    "--per_file": [
        "documents a.txt | --per_file",
        "documents | --per_file",
        "documents a.csv |! --per_file",
        "translation a.txt |! --per_file",
    ],
    "--average_flips": ["images a.png | --average_flips", "documents a.txt |! --average_flips"],
    "--skip_bad": ["documents a.txt |! --skip_bad"],
    "--encoding": [
        "documents a.csv | --encoding latin-1",
        "documents a.xlsx |! --encoding latin-1",
        "images a.png |! --encoding latin-1",
    ],
    "--header": ["documents a.csv --column 1 | --header false", "documents a.txt |! --header false"],
    "--quoting": ["documents quoted.csv | --quoting false", "documents a.xlsx |! --quoting false"],
    "--pair_column": ["documents a.csv |! --pair_column other", "translation a.txt |! --pair_column other"],
    "--sheet": ["documents a.xlsx | --sheet second", "documents a.csv |! --sheet second"],
    "--max_new_tokens": ["language_model a.txt | --max_new_tokens 1", "translation a.txt |! --max_new_tokens 1"],
    "--max_context": ["language_model a.txt | --max_context 2", "translation a.txt |! --max_context 2"],
    "--temperature": ["language_model a.txt --seed 0 | --temperature 9"],
    "--top_p": [
        "language_model a.txt --temperature 9 --seed 0 | --top_p 0.001",
        "language_model a.txt --temperature 0 |! --top_p 0.5",
    ],
    "--seed": [
        "language_model a.txt --temperature 9 --seed 0 | --seed 1",
        "language_model a.txt --temperature 0 |! --seed 1",
    ],
}


def test_every_option_has_a_case():
    options = {name for name in options_in_help("predict") if not name.startswith("--data.")}
    # --trust_code only permits, and is tested with a model that has its own attention.
    assert options - {"--help", "--trust_code"} == set(OPTION_CASES)


@pytest.mark.parametrize("case", [case for cases in OPTION_CASES.values() for case in cases])
def test_an_option_is_used_or_refused(trained, tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(lines := "one one one. two six\nfour\n")
    (tmp_path / "long.txt").write_text("soup " * 1000 + "rain " * 1000)
    tiny.picture("red").save("a.png")
    tiny.write_table(tmp_path / "a.csv", [["rain é", "soup", "a.png"]], ["text", "other", "path"])
    workbook = openpyxl.Workbook()
    for sheet, text in [(workbook.active, "rain"), (workbook.create_sheet("second"), "soup")]:
        sheet["A1"], sheet["A2"] = "text", text
    workbook.active["B1"] = "label"
    workbook.save("a.xlsx")
    (tmp_path / "quoted.csv").write_text('text\n"rain"\n')
    (task, *base), added = (part.split() for part in case.split("|"))

    def outcome(*flags):
        out = triptych("predict", trained(task), *base, *flags, stdin=lines).out
        return out, [file.read_bytes() for file in tmp_path.glob("out.*")]

    without = outcome()
    if added[0] == "!":
        assert refusal("predict", trained(task), *base, *added[1:])
    else:
        assert outcome(*added) != without
