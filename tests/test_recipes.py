"""The recipes' presets, and the pages that are written from their records."""

import math

import pytest
import yaml

from benchmarks import recipes
from tests.support.commands import logged, results
from tests.support.tasks import task_from
from triptych._support.places import PRESETS
from triptych.storage.run_folder import RunFolder

RECORDS = recipes.read_records()


def test_the_pages_show_every_recipes_record():
    assert [record.preset for record in RECORDS] == [
        preset for preset in recipes.RECIPES if (PRESETS / f"{preset}.yaml").exists()
    ]
    for page, text in recipes.pages(RECORDS).items():
        assert page.read_text(encoding="utf-8") == text
        assert all(f"{record.preset}.yaml" in text for record in RECORDS)


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.preset)
def test_a_recipe_is_as_long_as_its_record_and_has_a_gradient_for_every_weight(configs, record):
    preset = PRESETS / f"{record.preset}.yaml"
    settings = yaml.safe_load(preset.read_bytes())
    length = "steps" if "max_steps" in settings["trainer"] else "epochs"
    assert settings["trainer"][f"max_{length}"] == record.results["training"][length]
    task = task_from(preset, "--data.path", task_from(configs[settings["task"]]).data.options.path)
    task.summed_loss(next(iter(task.data.train_dataloader()))).backward()
    assert all(weight.grad.isfinite().all() for weight in task.network.parameters())


def test_a_record_holds_the_curve_and_wilsons_interval_and_no_local_path(trained, tmp_path):
    run = trained("documents")
    recipes.add("imdb", RunFolder(run), "an abacus", tmp_path)
    (record,) = recipes.read_records(tmp_path)
    assert (record.results["metrics"], record.results["data"]["path"]) == (results(run)["metrics"], "texts.csv")
    accuracies = [row["validation/accuracy"] for row in logged(run) if "validation/accuracy" in row]
    assert [float(row["epochs"]) for row in record.curve] == list(range(1, 9))
    assert [float(row["validation/accuracy"]) for row in record.curve] == pytest.approx(accuracies, abs=1e-5)
    share, count, z = record.score / 100, record.results["data"]["splits"]["test"], 1.959964
    centre, half = share + z**2 / (2 * count), z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    assert record.interval == pytest.approx([100 * (centre + side * half) / (1 + z**2 / count) for side in (-1, 1)])
    assert recipes.plot([record]).startswith(b"\x89PNG")
