"""Made-up studies of a realistic shape, so that a report can be tested without training."""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from triptych.evaluation.scorer import TOKEN_LOSS, Metric
from triptych.studies.cost import Cost
from triptych.studies.origin import Command, Origin, UsersCode
from triptych.studies.records import Record
from triptych.studies.report import Report
from triptych.studies.tuning import Search

LABELS = [
    *("Softmax", "Linear attention", "GLA", "Mamba-2", "DeltaNet", "Gated DeltaNet", "Kimi Delta Attention"),
    *("DeltaProduct", "Latent attention", "Differential attention", "Forgetting attention", "Softmax with ALiBi"),
    *("Gated DeltaNet + softmax", "DeltaNet, β up to 2", "No mixing (control)"),
]
ROUNDS = [6, 10, 15, 24]
ACCURACY = Metric("accuracy", higher_is_better=True)


def at_lengths(metric, length, unit, multiples):
    return [replace(metric, name=metric.name + f"_{n}x" * (n > 1), length=(n * length, unit)) for n in multiples]


TASKS = {
    "recall": ("Recall", at_lengths(replace(ACCURACY, chance=1 / 64), 16, "pairs", (1, 2)), 0.99),
    "selective_copy": ("Selective copying", at_lengths(replace(ACCURACY, chance=1 / 16), 64, "tokens", (1, 2)), 0.97),
    "parity": ("Parity", at_lengths(replace(ACCURACY, chance=0.5), 16, "bits", (1, 4)), 0.5),
    "permutation": ("Permutations", [replace(ACCURACY, chance=1 / 6)], 0.4),
    "language_model": ("Language model", at_lengths(TOKEN_LOSS, 64, "tokens", (1, 4)), 2.1),
    "translation": ("Translation", [Metric("bleu", higher_is_better=True, decimals=2, scale=100)], 75),
    "documents": ("Documents (ListOps)", [ACCURACY], 0.67),
    "images": ("Images", [ACCURACY], 0.91),
}


def made_up(config, label, *, is_first, seeds=None, task=None):
    """Makes a variant's record, which is the same whichever other variants are made."""
    title, metrics, usual = TASKS[task or config]
    random = np.random.default_rng(zlib.crc32(f"{config} {label}".encode()))
    is_probe, is_control, scale = metrics[0].chance is not None, "control" in label, metrics[0].scale
    count = seeds or (ROUNDS[-1] if is_first else int(random.choice(ROUNDS)))
    shifts = [0, 0, -0.03, -0.3, 0.012, 0.5] if is_probe else [0, 0.001, 0.008, -0.02, -0.06, 0.03]
    scores = {}
    for number, metric in enumerate(metrics):
        shift = 0 if is_first else -0.55 if is_control else random.choice(shifts)
        centre = usual + scale * (shift - 0.2 * number) * (1 if metric.higher_is_better else -1)
        values = random.normal(centre, 0.004 * scale * (1 + 5 * abs(shift)), count)
        scores[metric.name] = dict(enumerate((values.clip(metric.chance, 1) if is_probe else values).tolist(), 1))
    finals, is_slow = scores[metrics[0].name], label == "GLA" and config == "selective_copy"
    endings = {seed: "cap" if is_slow else "solved" if y > 0.95 else "plateau" for seed, y in finals.items()}
    speed = random.integers(4, 25)
    steps = {seed: 6000 if is_slow else 100 * int(speed + random.integers(6)) if is_probe else 800 for seed in finals}
    start = metrics[0].chance or (0 if metrics[0].higher_is_better else 4)
    curves = {
        seed: {
            x: y + (start - y) * float(np.exp(-speed / 3 * x / steps[seed])) for x in range(100, steps[seed] + 1, 100)
        }
        for seed, y in finals.items()
    }
    edge = "highest" if (label, config) == ("Mamba-2", "images") else None
    rates = dict.fromkeys([0.001, 0.002, 0.004], 0.5)
    return Record(
        config=config,
        title=title,
        description=f"A sentence that says what the model must do in the task {title}, and why that is hard.",
        table="Probes" if is_probe else "Real tasks",
        variant=label.lower().replace(" ", "_"),
        label=label,
        is_control=is_control,
        must_see_attention=usual != 0.5,
        split="test",
        compared=metrics,
        series=metrics if metrics[0].length else [],
        rounds=ROUNDS,
        scores=scores,
        endings=endings if is_probe else {},
        steps=steps if is_probe else {},
        curve_metric=f"validation/{metrics[0].name}",
        curves=curves,
        search=Search("validation/score", rates, 0.004 if edge else 0.002, edge, peak=0, low=1),
        changes={} if is_first else {"model.core.mixer": label.lower().split()[0]},
        parameters=52_000 + int(random.integers(500)),
        should_match=True,
        throughput=41_000.0,
        unit="tokens",
    )


def origin(command):
    versions = {"triptych": "0.3.0", "python": "3.12.1", "torch": "2.11.0", "lightning": "2.6.6"}
    code = [UsersCode("Mine", "mine.py", "5e" * 32)]
    return Origin(command=command, date="2026-03-04", machine="A CPU", versions=versions, commit="ab12" * 10, code=code)


def bench(labels=LABELS, tasks=tuple(TASKS)):
    """Has twelve scores, and two more tasks that are only plotted against the size of the state."""
    records = [made_up(config, label, is_first=label == labels[0]) for config in tasks for label in labels]
    sizes = {label: 512 * (2 + number % 5) * ("control" not in label) for number, label in enumerate(labels)}
    records = [replace(own, state_bytes=16 * sizes[own.label]) if own.config == "recall" else own for own in records]
    for width in (1, 4):
        for label in labels:
            own = made_up(f"recall_{width}", label, is_first=False, seeds=3, task="recall")
            facts = {"title": f"Recall, width {16 * width}", "state_bytes": width * sizes[label]}
            records.append(replace(own, is_judged=False, changes={}, **facts))
    lengths = [128, 256, 512, 1024, 2048, 4096]
    costs = {
        label: Cost(
            "A causal stack.",
            52_000,
            16_000,
            lengths,
            *([unit * (n + 2) * x ** (1 + n % 2 / 2) for x in lengths] for unit in (90, 20, 1e-6, 900)),
        )
        for n, label in enumerate(labels)
    }
    variants = [own.variant for own in records[1 : len(labels) - 1]]
    command = Command(name="bench", arguments=variants, folder=Path("runs/bench"), tune=(0.5, 1, 2))
    return Report("Verdicts", records, costs=costs, notes=["These are small models."], origin=origin(command))


def ablation():
    labels = ["positions=rotary", "positions=sinusoidal"]
    records = [
        replace(made_up(config, label, is_first=label == labels[0], seeds=6), description="", table="")
        for config in ("translation", "documents")
        for label in labels
    ]
    options = {"config": ["translation.yaml", "documents.yaml"], "vary": ["model.core.positions=rotary,sinusoidal"]}
    return Report("Ablation", records, origin=origin(Command(name="ablate", options=options)))
