"""The medium and full suites' public data sets, on small copies in the hub's layout."""

import json
import math

import datasets
import numpy as np
import pytest
import yaml
from PIL import Image

from tests.support import tiny
from tests.support.commands import results, triptych
from tests.support.reading import content
from triptych.errors import InputError
from triptych.runs.config import parse_config
from triptych.studies.suite import Suite


def write_copy(folder, subset, splits):
    for name, rows in splits.items():
        datasets.Dataset.from_list(rows).to_parquet(folder / f"{name}-00000-of-00001.parquet")
    files = [{"split": name, "path": f"{name}-*"} for name in splits]
    (folder / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': subset, 'data_files': files}])}\n---\n"
    )


def data_of(task, folder, subset, splits, *flags):
    write_copy(folder, subset, splits)
    return parse_config(Suite.read("full").layers(task, False), [f"--data.path={folder}", *flags]).build_data()


def test_multinli_is_read_as_pairs_and_tested_on_the_matched_set(tmp_path):
    rows = [
        {"promptID": i // 3, "premise": f"premise {i // 3}", "hypothesis": text, "genre": "fiction", "label": i % 3}
        for i, (text, _) in enumerate(tiny.documents())
    ]
    splits = {"train": rows[:60], "validation_matched": rows[60:75], "validation_mismatched": rows[75:]}
    data = data_of("documents", tmp_path, "default", splits)
    for split, own in zip(("train", "test", "validation"), splits.values(), strict=True):
        assert content(data, split) == sorted((f"{r['premise']}\t{r['hypothesis']}", str(r["label"])) for r in own)
    assert data.description.pair_column == "hypothesis"
    with pytest.raises(InputError, match="has the splits 'train', 'validation_matched'"):
        _ = data_of("documents", tmp_path, "default", splits, "--data.test_split=matched").summary


@pytest.mark.parametrize("flags", [[], ["--data.rows_are_lines=null"]])
def test_wikitext_is_read_as_running_text(tmp_path, flags):
    lines = ["", " = Title = \n", "", *(f" {text} . \n" for text, _ in tiny.documents())]
    splits = {name: [{"text": line} for line in lines] for name in ("train", "validation", "test")}
    data = data_of("language_model", tmp_path, "wikitext-103-raw-v1", splits, *flags)
    passages = list(data.examples(data.corpus.splits["test"]))
    assert "".join(passage.input for passage in passages) == "".join(line or "\n" for line in lines).strip()
    assert [passage.target for passage in passages].count("starts") == 1


def rows_of(task):
    texts, generator = [text for text, _ in tiny.documents()], np.random.default_rng(0)
    if task == "language_model":
        return [{"text": f" {' '.join(generator.choice(texts, 3))} \n"} for _ in range(400)]
    if task == "translation":
        return [{"en": source, "de": target} for source, target in tiny.pairs()]
    if task == "documents":
        return [{"premise": text, "hypothesis": text[::-1], "label": i % 3} for i, text in enumerate(texts)]
    pixels = generator.integers(0, 256, (40, 32, 32, 3), dtype=np.uint8)
    return [{"img": Image.fromarray(own), "label": i % 2} for i, own in enumerate(pixels)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task"), [(name, task) for name in ("medium", "full") for task in Suite.read(name).tasks]
)
def test_each_task_trains_for_a_few_steps_at_its_smallest_size(tmp_path, name, task):
    suite = Suite.read(name)
    own, flags = suite.tasks[task], ["--data.held_out=8", "--data.batch_size=4"]
    if not own.config.startswith("probe-"):
        (folder := tmp_path / "data").mkdir()
        names = ["train", *(["validation_matched"] if task == "documents" else ["validation", "test"])]
        write_copy(folder, "wikitext-103-raw-v1", dict.fromkeys(names, rows_of(task)))
        is_text = task in ("language_model", "translation")
        flags = [f"--data.path={folder}", "--data.batch_tokens=512" if is_text else "--data.batch_size=8"]
    for number, layer in enumerate(suite.layers(task, False)):
        (tmp_path / f"{number}.yaml").write_text(yaml.safe_dump(dict(layer)))
        flags += ["--config", tmp_path / f"{number}.yaml"]
    flags += ["--trainer.max_steps=2", "--trainer.val_check_interval=2", "--trainer.check_val_every_n_epoch=null"]
    flags += ["--trainer.limit_val_batches=1", "--trainer.limit_test_batches=1", "--wandb.mode=disabled"]
    size = min(own.sizes, default=1)
    triptych("train", *flags, "--size", size, "--run_dir", tmp_path / "run")
    found = results(tmp_path / "run")
    assert found["training"]["steps"] == 2 * size
    assert all(math.isfinite(score) for score in found["metrics"].values())
    assert any(key.startswith("test/") for key in found["metrics"])
