import csv
import math

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from tests.support import published as publishing
from tests.support import tiny
from tests.support.commands import refusal, results, triptych
from triptych import load
from triptych.core.positions import sinusoids
from triptych.runs.config import parse_config
from triptych.storage.config_files import find_config, read_config
from triptych.tasks.language_model.model import LanguageModel, LanguageModelDescription


@pytest.mark.parametrize(
    ("size", "heads", "parameters"),
    [("small", 12, 124_439_808), ("medium", 16, 354_823_168), ("large", 20, 774_030_080), ("xl", 25, 1_557_611_200)],
)
def test_the_presets_have_the_sizes_of_gpt2(size, heads, parameters):
    config = parse_config([read_config(find_config(f"gpt2-{size}.yaml"))])
    sizes = {"vocabulary_size": config.data.vocabulary_size, "max_length": config.data.max_length}
    with torch.device("meta"):
        model = LanguageModel(config.model, LanguageModelDescription(**sizes, text_columns=[]))
    assert (config.model.core.heads, sum(p.numel() for p in model.parameters())) == (heads, parameters)


def test_it_learns_to_count_and_keeps_its_lowest_perplexity(trained):
    run = trained("language_model")
    assert load(run)(["one two three"], max_new_tokens=4)[0]["continuation"] == " four five six\n"
    metrics = results(run)["metrics"]
    assert metrics["test/perplexity"] == pytest.approx(math.exp(metrics["test/loss"]))
    with (run / "metrics.csv").open() as file:
        seen = [float(row["validation/perplexity"]) for row in csv.DictReader(file) if row["validation/perplexity"]]
    assert metrics["validation/perplexity"] == min(seen) < max(seen)


@pytest.mark.parametrize(("size", "stride"), [(48, None), (48, 20), (16, 1), (7, 7)])
@torch.no_grad()
def test_scores_match_a_strided_loop_over_transformers(published, tmp_path, size, stride):
    text = f"{tiny.counting(14)}<|endoftext|>\ncafé {tiny.counting(9)}".strip()
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    flags = ["--data.path", tmp_path / "text.txt", "--data.max_length", size, *[f"--stride={stride}"] * bool(stride)]
    (report,) = triptych("evaluate", published("gpt2"), *flags, "--json").objects
    ids = torch.tensor([0, *hf.AutoTokenizer.from_pretrained(published("gpt2"))(text)["input_ids"]])
    theirs, found = publishing.reference(published("gpt2")), {}
    for start in range(0, len(ids) - 1, stride or size):
        window = ids[start : start + size + 1]
        losses = F.cross_entropy(theirs(window[None, :-1]).logits[0], window[1:], reduction="none")
        for position, loss in enumerate(losses.tolist(), 1):
            found.setdefault(start + position, (position, loss))
    total, text_bytes = sum(loss for _, loss in found.values()), len(text.replace("<|endoftext|>", "").encode())
    assert report["data"]["tokens"] == len(found) == len(ids) - 1 > 100
    assert report["metrics"]["test/perplexity"] == pytest.approx(math.exp(total / len(found)), rel=1e-4)
    assert report["metrics"]["test/bits_per_byte"] == pytest.approx(total / math.log(2) / text_bytes, rel=1e-5)
    assert [row["position"] for row in report["loss_by_position"]] == list(range(1, size + 1))
    for row in report["loss_by_position"]:
        losses = [loss for position, loss in found.values() if position == row["position"]]
        assert (row["loss"], row["tokens"]) == pytest.approx((sum(losses) / len(losses), len(losses)), rel=1e-4)


@torch.no_grad()
def test_sinusoidal_positions_extend_past_the_trained_length(trained, tmp_path):
    model, text = load(run := trained("language_model")), tiny.counting(12).strip()
    (tmp_path / "text.txt").write_text(text)
    ids = torch.tensor([model.description.control.end, *model.tokenizer.encode([text])[0]])
    model.network.embedding.positions.table = sinusoids(torch.arange(100), 32)
    expected = F.cross_entropy(model.network(ids[None, :-1])[0], ids[1:], reduction="none")
    outcome = triptych("evaluate", run, "--data.path", tmp_path / "text.txt", "--data.max_length", 100, "--json")
    assert len(expected) > 2 * model.description.max_length
    assert [row["loss"] for row in outcome.objects[0]["loss_by_position"]] == pytest.approx(expected.tolist(), abs=1e-4)
    assert "does not fill a window of 100" in outcome.err
    assert "33 to 64" in triptych("evaluate", run, "--data.max_length", 64).out


def test_a_length_or_stride_that_cannot_be_used_is_refused(published, tmp_path):
    (tmp_path / "text.txt").write_text("one two")
    command = ("evaluate", published("gpt2"), "--data.path", tmp_path / "text.txt")
    assert "learned positions (model.core.positions) for only 48" in refusal(*command, "--data.max_length", 49)
    for stride in (0, 49):
        assert "--stride must be from 1 to the window's 48" in refusal(*command, "--stride", stride)


def test_predict_continues_each_line(trained, tmp_path):
    def lines(*options):
        return triptych("predict", run, *options, stdin="two three\n\nfour\n").out.splitlines()

    run = trained("language_model")
    assert lines("--max_new_tokens", 2) == ["two three four five", "", "four five six"]
    drawn = lines("--temperature", 3, "--top_k", 9, "--top_p", 0.95, "--seed", 4)
    assert drawn == lines("--temperature", 3, "--top_k", 9, "--top_p", 0.95, "--seed", 4, "--batch_size", 1) != lines()
    table = tiny.write_table(tmp_path / "prompts.csv", [("three four", 7)], ("text", "id"))
    assert triptych("predict", run, table, "--max_new_tokens", 1).out.startswith("text,id,continuation,score")
    assert "--beam_size does not apply" in refusal("predict", run, "--beam_size", 2)
    assert "top_p must be above 0" in refusal("predict", run, "--top_p", 0, stdin="one")
    assert "reads its last 24" in triptych("predict", run, stdin="one " * 99).err


def test_longer_test_windows_give_the_loss_that_evaluate_does_at_that_length(configs, tmp_path):
    flags = "--config", configs["language_model"], "--model.test_longer=[2,4]", "--trainer.max_steps=9"
    triptych("train", *flags, "--run_dir", tmp_path)
    for factor in (2, 4):
        (found,) = triptych("evaluate", tmp_path, f"--data.max_length={24 * factor}", "--json").objects
        assert results(tmp_path)["metrics"][f"test/loss_{factor}x"] == pytest.approx(found["metrics"]["test/loss"])
    assert "learned positions end" in refusal("data", *flags, "--model.core.positions=learned")
