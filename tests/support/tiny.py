"""Tiny data sets that can be learnt in seconds, and models to match."""

import csv
import random

import numpy as np
import torch
import yaml
from PIL import Image

from triptych.tasks.classification.classes import Classes
from triptych.tasks.documents.model import DocumentDescription
from triptych.tasks.images.model import ImageDescription
from triptych.tasks.images.pixels import ImageFormat
from triptych.tasks.translation.model import TranslationDescription

TASKS = ["translation", "documents", "images", "language_model"]
TOPICS = {"food": "bread cheese soup café", "sport": "goal match race team", "weather": "rain storm snow wind"}
COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}
DIGITS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf", "six": "sechs"}

CLASSES = Classes(["a", "b", "c"], [1, 1, 1], 3, multilabel=False)
TRANSLATION = TranslationDescription(
    vocabulary_size=11, max_length=32, source_lang="en", target_lang="de", bleu_tokenizer="13a"
)
DOCUMENTS = DocumentDescription(
    vocabulary_size=11, max_length=32, long_documents="truncate", text_columns=[], classes=CLASSES
)
IMAGES = ImageDescription(image=ImageFormat(8, (0.5,) * 3, (0.25,) * 3), image_column=None, classes=CLASSES)


def scrambled(module, deviation=0.3):
    """With every parameter random, so that no zero bias or unit gain hides a fault."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * deviation)
    return module.eval()


def documents(count=90):
    chance, filler = random.Random(0), ["the", "a", "some", "very", "this", "that", "and", "of"]
    rows = {}
    while len(rows) < count:
        label = list(TOPICS)[len(rows) % 3]
        words = chance.choices(TOPICS[label].split(), k=2) + chance.choices(filler, k=chance.randint(0, 9))
        rows.setdefault(" ".join(chance.sample(words, len(words))), label)
    return list(rows.items())


def pairs(count=150):
    chance = random.Random(0)
    rows = {}
    while len(rows) < count:
        words = chance.choices(list(DIGITS), k=chance.randint(1, 6))
        rows[" ".join(words)] = " ".join(DIGITS[word] for word in words)
    return list(rows.items())


def counting(lines=900):
    """Each line counts on from a random word to the last, so all but its first word can be predicted."""
    chance = random.Random(0)
    return "".join(" ".join(list(DIGITS)[chance.randrange(4) :]) + "\n" for _ in range(lines))


def picture(colour, seed=0, size=(8, 8)):
    noise = np.random.default_rng(seed).integers(-30, 30, (size[1], size[0], 3))
    return Image.fromarray((noise + COLOURS[colour]).astype(np.uint8))


def write_table(path, rows, header=("text", "label"), encoding="utf-8", **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([header, *rows] if header else rows)
    return path


def write_images(folder, per_class=20, first_seed=0, colours=COLOURS):
    for colour in colours:
        (folder / colour).mkdir(parents=True)
        for seed in range(first_seed, first_seed + per_class):
            picture(colour, seed).save(folder / colour / f"{seed}.png")
    return folder


def write_configs(folder):
    data = {
        "translation": {"path": write_table(folder / "pairs.csv", pairs(), ("en", "de")), "batch_tokens": 100},
        "documents": {"path": write_table(folder / "texts.csv", documents()), "batch_size": 11, "token_dropout": 0.1},
        "images": {
            "path": write_images(folder / "pictures"),
            "batch_size": 7,
            "augmentation": {"flip": True, "crop_padding": 1, "mixup": 0.2, "erasing": 0.2},
        },
    }
    data = {task: options | {"path": str(options["path"])} for task, options in data.items()}
    data["joint"] = dict(data)
    (folder / "counting.txt").write_text(counting(), encoding="utf-8")
    data["language_model"] = {"path": str(folder / "counting.txt"), "max_length": 24, "batch_tokens": 240}
    data["probes"] = {"path": "probe:recall", "length": 4, "held_out": 8, "batch_size": 7, "epoch_batches": 6}
    core = {"width": 32, "heads": 2, "layers": 1, "feedforward": 48}
    for task in data:
        config = {
            "task": task,
            "model": {"core": core, "optimizer": {"lr": 0.01}, "tf32": False},
            "data": data[task],
            "trainer": {"max_epochs": 3, "accelerator": "cpu", "precision": "32-true", "log_every_n_steps": 1},
            "wandb": {"mode": "disabled"},
            "panels": {"examples": 0},
        }
        if task == "images":  # The joint model has the other stem.
            config["model"] |= {"stem": "convolutional", "patch_size": 2}
        if task == "documents":  # The joint model has none.
            config["model"] |= {"bigram_buckets": 61}
        (folder / f"{task}.yaml").write_text(yaml.safe_dump(config))
    return {task: folder / f"{task}.yaml" for task in data}
