import csv
import math

import pytest
import torch
import transformers as hf

from tests.support import published as publishing
from tests.support import tiny
from tests.support.commands import refusal, results, triptych
from triptych import load
from triptych.experiment.config import parse_config
from triptych.experiment.config_files import find_config, read_config
from triptych.models.language_model import LanguageModel
from triptych.preprocessing.description import LanguageModelDescription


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


def test_perplexity_matches_transformers_over_the_same_windows(published, tmp_path):
    (tmp_path / "text.txt").write_text(text := tiny.counting(20).strip())
    (report,) = triptych("evaluate", published("gpt2"), "--data.path", tmp_path / "text.txt", "--json").objects
    ids = torch.tensor([[0, *hf.AutoTokenizer.from_pretrained(published("gpt2"))(text)["input_ids"]]])
    theirs, total = publishing.reference(published("gpt2")), 0
    for start in range(0, ids.shape[1] - 1, 48):
        window = ids[:, start : start + 49]
        total -= theirs(window[:, :-1]).logits[0].log_softmax(-1).gather(1, window[0, 1:, None]).sum().item()
    assert report["data"]["tokens"] == ids.shape[1] - 1 > 100
    assert report["metrics"]["test/perplexity"] == pytest.approx(math.exp(total / (ids.shape[1] - 1)), rel=1e-4)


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
