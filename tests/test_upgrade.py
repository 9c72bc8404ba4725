"""Upgrading gives what an older format stored the form of today's, and leaves today's alone."""

import json
import shutil

import pytest
import torch

from tests.support.stored import STORED
from triptych.registry import find_task
from triptych.storage.config_files import flatten, read_config
from triptych.storage.run_folder import FORMAT
from triptych.storage.upgrade import upgrade_model, upgrade_module, upgrade_settings

TODAY = STORED / f"format-{FORMAT}"


def upgraded_settings(run):
    settings = read_config(run / "config.yaml")
    return upgrade_settings(settings, find_task(settings["task"]).options_type)


def model_of(folder):
    return json.loads((folder / "config.json").read_bytes())


def module_of(run):
    return torch.load(run / "checkpoints" / "last.ckpt", weights_only=True).get("triptych_module")


@pytest.mark.parametrize("task", ["documents", "images", "joint"])
def test_todays_config_is_unchanged(task):
    assert upgraded_settings(TODAY / task) == read_config(TODAY / task / "config.yaml")


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_config_reads_each_tasks_data_by_the_rules_that_it_had(version):
    settings = flatten(upgraded_settings(STORED / f"format-{version}" / "joint"))
    assert [settings[f"data.{task}.rules"] for task in ("translation", "documents", "images")] == [2, 2, 2]
    assert settings["data.documents.literal_labels"] is (version == 1)  # Format 2 had the option, and keeps it.
    assert "data.translation.literal_labels" not in settings


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_model_gets_todays_keys_and_keeps_its_values(version):
    folder = STORED / f"format-{version}" / "documents" / "model"
    upgraded = upgrade_model(model_of(folder), folder)
    assert upgraded.keys() == model_of(TODAY / "documents" / "model").keys()
    assert {key: upgraded[key] for key in model_of(folder)} == model_of(folder)


def test_an_older_image_model_learns_of_flips_from_its_run_and_an_export_does_not(tmp_path):
    run = STORED / "format-2" / "images"
    flips = read_config(run / "config.yaml")["data"]["augmentation"]["flip"]
    assert upgrade_model(model_of(run / "model"), run / "model")["data"]["trained_with_flips"] is flips
    export = shutil.copytree(run / "model", tmp_path / "export")
    assert upgrade_model(model_of(export), export)["data"]["trained_with_flips"] is None


def test_a_checkpoints_module_gets_todays_keys_if_it_has_one():
    assert upgrade_module(module_of(STORED / "format-2" / "documents")).keys() == module_of(TODAY / "documents").keys()
    assert upgrade_module(module_of(STORED / "format-1" / "documents")) is None
