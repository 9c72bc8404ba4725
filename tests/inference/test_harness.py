"""The oracle is the harness's own class for transformers."""

import json

import lm_eval
import pytest
import yaml
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from tests.support import tiny
from tests.support.commands import refusal, triptych
from triptych import InputError, load
from triptych.evaluation.harness import HarnessModel

LONG = tiny.counting(30)
PAIRS = [("one two", " three"), ("one two", " six"), ("one two ", "three four"), ("", "café"), (LONG, " the end")]


def requests(kind, arguments):
    return [Instance(kind, {}, own, number) for number, own in enumerate(arguments)]


@pytest.fixture(params=["gpt2", "llama"])
def models(request, published):
    folder = published(request.param)
    return HarnessModel(load(folder), 3), HFLM(str(folder), device="cpu", dtype="float32")


def test_each_kind_of_request_gets_the_answer_of_transformers(models):
    def answers(kind, arguments):
        return [getattr(model, kind)(requests(kind, arguments)) for model in models]

    prompts = "one two", "the rain", LONG
    ours, theirs = answers("generate_until", [(text, {"until": [], "max_gen_toks": 9}) for text in prompts])
    assert ours == theirs
    stops = [(text, {"until": [whole[3:5]], "max_gen_toks": 9}) for text, whole in zip(prompts, ours, strict=True)]
    cut, expected = answers("generate_until", stops)
    assert cut == expected != ours

    likeliest = [
        (text, own["continuation"]) for text in prompts[:2] for own in models[0].predictor([text], max_new_tokens=1)
    ]
    ours, theirs = answers("loglikelihood", [*PAIRS, *likeliest])
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], rel=1e-4)
    assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]
    assert {is_greedy for _, is_greedy in ours} == {False, True}

    ours, theirs = answers("loglikelihood_rolling", [("one",), (LONG,)])
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_a_request_that_cannot_be_served_is_refused(trained):
    model = HarnessModel(load(trained("language_model")))
    greedy = ({"max_gen_toks": 3}, {"max_gen_toks": 3, "num_beams": 1})
    assert len(set(model.generate_until(requests("generate_until", [("one", own) for own in greedy])))) == 1
    with pytest.raises(InputError, match="generates with num_beams"):
        model.generate_until(requests("generate_until", [("one", {"num_beams": 4})]))
    with pytest.raises(InputError, match="the model's 24 tokens"):
        model.loglikelihood(requests("loglikelihood", [("one", LONG)]))


def test_options_that_do_not_apply_are_refused(trained, tmp_path):
    run = trained("language_model")
    assert "is for a language model" in refusal("evaluate", trained("images"), "--harness=piqa")
    assert "give --harness TASKS too" in refusal("evaluate", run, "--limit=3")
    assert "--stride does not apply" in refusal("evaluate", run, "--harness=piqa", "--stride=3")
    assert "--data.path does not apply" in refusal("evaluate", run, "--harness=piqa", "--data.path", tmp_path)
    assert "takes a folder" in refusal("evaluate", run, "--harness=piqa", "--include_path", tmp_path / "gone")


@pytest.mark.slow
def test_the_command_gives_the_results_of_the_harness(published, tmp_path):
    rows = [{"text": text, "label": list(tiny.TOPICS).index(label)} for text, label in tiny.documents(12)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "topics",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{text}}:",
        "doc_to_choice": list(tiny.TOPICS),
        "doc_to_target": "label",
    }
    (tmp_path / "topics.yaml").write_text(yaml.safe_dump(task))
    (tmp_path / "gone.yaml").write_text(yaml.safe_dump(task | {"task": "gone", "dataset_kwargs": {"data_files": "a"}}))
    command = "evaluate", published("gpt2"), "--include_path", tmp_path, "--limit=9", "--num_fewshot=1", "--harness"
    (ours,) = triptych(*command, "topics", "--json").objects
    model, tasks = (
        HFLM(str(published("gpt2")), device="cpu"),
        TaskManager(include_path=tmp_path, include_defaults=False),
    )
    theirs = lm_eval.simple_evaluate(model, tasks=["topics"], task_manager=tasks, limit=9, num_fewshot=1)
    assert ours["results"] == theirs["results"]
    assert ours["n-samples"]["topics"]["effective"] == 9
    assert f"{theirs['results']['topics']['acc,none']:.4f}" in triptych(*command, "topics").out
    assert "cannot load gone" in refusal(*command, "gone")
    assert "has no task topiks" in refusal(*command, "topiks")
