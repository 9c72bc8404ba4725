"""Every option of `evaluate`, `heads` and `deletion` changes what the command does, or is refused."""

import shutil
from dataclasses import fields
from functools import cache

import pytest

from tests.support import tiny
from tests.support.commands import options_in_help, refusal, triptych
from triptych import InputError, load
from triptych.registry import find_task
from triptych.runs.evaluation_data import EvaluationData
from triptych.storage.run_folder import RunFolder
from triptych.tasks.language_model.model import LanguageModel

OF_TRAINING = {
    **dict.fromkeys(["max_held_out", "num_workers", "batch_size", "batch_tokens", "train_crop", "image_size"], 4),
    **dict.fromkeys(["validation_fraction", "test_fraction", "token_dropout", "center_crop"], 0.2),
    "allow_seen": "true",
    "max_tokens": 500,
    "shift_windows": "true",
    "tokenizer": "mine.json",
    "min_validation": 9,
    "regression": "true",
    "tokens": "bytes",
    "vocabulary_size": 300,
    "lowercase": "true",
    "fit_value_range": "false",
    "crop_originals": "false",
    "augmentation.flip": "true",
}
# Each is a task, and flags whose last one must change the outcome. NEW is a table of new data.
USED = [
    ("translation", "--data.max_length=3"),
    ("translation", "--data.prefix=six"),
    ("translation", "--data.bleu_tokenizer=char"),
    ("translation", "NEW --data.source_lang=fr"),
    ("translation", "NEW --data.target_lang=fr"),
    ("translation", "NEW --data.header=false"),
    ("translation", "NEW --data.header=false --data.source_column=2"),
    ("translation", "NEW --data.header=false --data.target_column=1"),
    ("translation", "--beam_size=0"),
    ("translation", "--length_penalty=-9"),
    ("translation", "--no_repeat_ngram=1"),
    ("translation", "--max_length=1"),
    ("translation", "--prefix=six"),
    ("documents", "--data.max_length=2"),
    ("documents", "--data.max_length=2 --data.long_documents=windows"),
    ("documents", "--data.max_length=2 --long_documents=windows"),
    ("documents", "--data.path=missing.csv"),
    ("documents", "NEW --data.subset=a"),
    ("documents", "NEW --data.test_split=a"),
    ("documents", "NEW --data.group_column=missing"),
    ("documents", "NEW --data.split_column=other"),
    ("language_model", "LINES --data.rows_are_lines=true"),
    ("documents", "NEW --data.encoding=cp1252"),
    ("documents", "NEW --data.quoting=false"),
    ("documents", "DOUBTFUL --data.rules=2"),
    ("documents", "NEW --data.text_column=other"),
    ("documents", "NEW --data.pair_column=other"),
    ("documents", "WRAPPED --data.detect_layout=false"),
    ("documents", "NEW --data.label_column=other"),
    ("documents", "NEW --data.labelled_by=./missing"),
    ("documents", "NEW --data.label_column=other --data.skip_bad=true"),
    ("documents", "NEW --data.label_separator=o"),
    ("documents", "NEW --data.exclude_classes=food"),
    ("documents", "NEW --data.label_column=vector --data.literal_labels=true"),
    ("documents", "NEW --data.max_train=4"),
    ("documents", "NEW --data.max_test=4"),
    ("documents", "NEW --data.max_test=4 --data.split_seed=1"),
    ("documents", "--no_baseline"),
    ("documents", "--task=images"),
    ("documents", "--device=none"),
    ("images", "NEW --data.image_column=other"),
    ("images", "NEW --data.sheet=a"),
    ("images", "--average_flips"),
    ("language_model", "--data.max_length=8"),
    ("language_model", "--stride=12"),
]
# Flags that mean nothing to the task or the data, of which the message must name the last.
REFUSED = [
    *((task, "--stride=4") for task in ("translation", "documents", "images")),
    *((task, "--no_baseline") for task in ("translation", "images", "language_model")),
    *((task, "--picture=a.png") for task in ("translation", "language_model")),
    ("documents", "--separate_documents"),
    ("documents", "--picture=a.csv"),
    ("documents", "--beam_size=2"),
    ("documents", "--average_flips"),
    ("documents", "--long_documents=ends --data.long_documents=windows"),
    ("documents", "--data.label_column=label"),
    ("documents", "NEW --data.split_seed=1"),
    ("documents", "NEW --data.decimal=comma"),
    ("documents", "NEW --data.max_train=4 --data.max_test=5"),
    ("documents", "SPLIT --data.max_train=4"),
    ("images", "--data.max_length=8"),
    ("images", "NEW --data.label_column=label"),
    ("language_model", "--max_length=8"),
]
TESTED_ELSEWHERE = {"--help", "--json", "--trust_code", "--examples", "--separate_documents"}
TESTED_ELSEWHERE |= {"--harness", "--include_path", "--limit", "--num_fewshot"}


def name_of(flags):
    return flags.split()[-1].partition("=")[0]


@pytest.fixture(scope="module")
def expand(tmp_path_factory):
    """Turns a case's flags into arguments."""
    folder = tmp_path_factory.mktemp("new")
    rows = [(text, label, "rain", "[0, 1, 0]") for text, label in tiny.documents(20)]
    new = {
        "translation": tiny.write_table(folder / "pairs.csv", tiny.pairs(5), ("en", "de")),
        "documents": tiny.write_table(folder / "texts.csv", rows, ("text", "label", "other", "vector")),
        "images": tiny.write_images(folder / "pictures", 1),
    }
    split = tiny.write_table(folder / "split" / "test.csv", tiny.documents(20)).parent
    tiny.write_table(folder / "outer" / "inner" / "texts.csv", tiny.documents(20))
    others = {"SPLIT": split, "WRAPPED": folder / "outer", "LINES": new["documents"]}
    replies = [(text, text[::-1], label) for text, label in tiny.documents(20)]
    others["DOUBTFUL"] = tiny.write_table(folder / "replies.csv", replies, ("body", "reply", "label"))
    return lambda task, flags: [
        f"--data.path={others.get(flag) or new[task]}" if flag.isupper() else flag for flag in flags
    ]


@pytest.fixture(scope="module")
def outcome(trained, expand, tmp_path_factory):
    """A command's scores, or its error."""

    @cache
    def copy_of(task):
        return shutil.copytree(trained(task), tmp_path_factory.mktemp("scored") / task)

    @cache
    def run(command, task, *flags):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("triptych.views.reports.answers_png", lambda *_: b"")  # Drawing would take most of the time.
            found = triptych(command, copy_of(task), *expand(task, flags), "--json", check=False)
        if found.code:
            return found.error
        return {key: value for key, value in found.objects[0].items() if key not in ("data", "options")}

    return run


def test_every_option_has_a_case():
    options = options_in_help("evaluate") | options_in_help("heads")
    options |= {f"--data.{f.name}" for task in tiny.TASKS for f in fields(find_task(task).data_type.options_type)}
    cases = {name_of(flags) for _, flags in USED + REFUSED} | {f"--data.{name.split('.')[0]}" for name in OF_TRAINING}
    assert options == cases | TESTED_ELSEWHERE | {"--batch_size"}


@pytest.mark.parametrize(("task", "flags"), USED)
def test_an_option_changes_the_outcome(outcome, task, flags):
    found = outcome("evaluate", task, *flags.split())
    assert found != outcome("evaluate", task, *flags.split()[:-1])
    assert "is a setting of training" not in found
    assert "is for new data" not in found


@pytest.mark.parametrize(("task", "flags"), REFUSED)
def test_an_option_that_does_not_apply_is_refused_by_name(outcome, task, flags):
    message = outcome("evaluate", task, *flags.split())
    assert message.startswith("error: ")
    assert name_of(flags).removeprefix("--") in message


@pytest.mark.parametrize("task", tiny.TASKS)
def test_settings_of_training_are_refused(trained, task):
    model, known = load(run := trained(task)), {f.name for f in fields(find_task(task).data_type.options_type)}
    for name, value in OF_TRAINING.items():
        if name.split(".")[0] in known:
            with pytest.raises(InputError, match=f"--data.{name} is a setting of training"):
                EvaluationData(RunFolder(run), model, ["--data.path=new", f"--data.{name}={value}"])


@pytest.mark.parametrize(("command", "task"), [("deletion", "documents"), ("heads", "language_model")])
def test_heads_and_deletion_take_data_options_as_evaluate_does(outcome, tmp_path, command, task):
    common = (command, task, "--examples=2", f"--picture={tmp_path / 'a.svg'}")
    assert outcome(*common, "--data.max_length=2").keys() == outcome(*common).keys()
    assert outcome(*common, "--data.max_length=2") != outcome(*common)
    assert "--data.lowercase is a setting of training" in outcome(*common, "--data.lowercase=true")


def test_the_batch_size_reaches_the_model(trained, monkeypatch):
    sizes, features = [], LanguageModel.features

    def spy(self, tokens):
        sizes.append(len(tokens))
        return features(self, tokens)

    run = trained("language_model")
    monkeypatch.setattr(LanguageModel, "features", spy)
    triptych("evaluate", run, "--batch_size", 3)
    assert max(sizes) == 3
    assert "--batch_size must be at least 1" in refusal("evaluate", run, "--batch_size", 0)
