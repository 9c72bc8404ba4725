"""Scores the original beside each fitted layer, and beside the converted model."""

import copy
import re
import time
from typing import Any

import numpy as np

from triptych.data.reader import Example
from triptych.evaluation.scorer import LOSS, Model, Scorer
from triptych.runs.evaluation import build_records, paired_differences, warn_if_few
from triptych.runs.run import Run
from triptych.storage.model_folder import StoredModel
from triptych.studies.conversion.request import is_new
from triptych.studies.cost import state_after
from triptych.training.module import module_from_stored_model
from triptych.training.run_length import limited_batches


def for_data(origin: StoredModel, name: str, like: Model) -> Model:
    """Gives the original the data's length and order of classes, so that both models are scored alike."""
    module = module_from_stored_model(origin, name, like.description).to(like.device)
    teacher = copy.copy(like)
    teacher.network, teacher.config, teacher.temperature = module.network, module.config, origin.temperature
    return teacher


def _scorer_of(model: Model) -> Scorer[Any, Any]:
    """Documents are read apart, since a mixer that forgets the unrelated ones before them would beat the original."""
    kind = model.spec.scorer_for(model.description)
    options: dict[str, Any] = {name: True for name in kind.options if name == "separate_documents"}
    return kind(model, **options)


def validation_examples(data: Any, limit: float) -> list[Example]:
    """Takes at least `limit` batches' worth of examples, from all over the validation split."""
    shards = data.evaluation_shards("validation", 0, 1)
    used = max(1, limited_batches(len(shards), limit))
    rows = np.sort(np.concatenate([shard.rows for shard in shards]))
    return data.evaluation_examples(rows[:: len(shards) // used])


def damage_of(teacher: Model, fitted: Model, examples: list[Example]) -> dict[int, float]:
    """Measures by how much the loss rises when one fitted layer alone takes its place in the original."""

    def loss() -> float:
        scorer = _scorer_of(teacher)
        return scorer.score(build_records(scorer, examples))[LOSS.name]

    before, damage, cores = loss(), {}, (teacher.config.core, fitted.config.core)
    for name, block in list(teacher.network.named_modules()):
        if (found := re.fullmatch(r".*\bblocks\.(\d+)", name)) and is_new(*cores, layer := int(found[1])):
            own, block.self_attention = block.self_attention, fitted.network.get_submodule(name).self_attention
            damage[layer] = loss() - before
            block.self_attention = own
    return damage


def compared(teacher: Model, converted: Model, run: Run) -> dict[str, Any]:
    """Scores both models on the examples of the run's own test, and times that."""
    shards = run.data.evaluation_shards("test", 0, 1)
    shards = shards[: limited_batches(len(shards), run.trainer.limit_test_batches)]
    examples = [example for shard in shards for example in run.data.examples_of(shard)]
    names = [example.group for example in examples]
    groups = np.unique(names, return_inverse=True)[1] if all(names) else None
    sides, facts = [], {}
    for side, model in {"converted": converted, "original": teacher}.items():
        scorer = _scorer_of(model)
        build_records(scorer, examples[:2])  # This compiles the kernels.
        started = time.perf_counter()
        sides.append((scorer, records := build_records(scorer, examples)))
        facts[side] = {"metrics": scorer.score(records), "seconds": round(time.perf_counter() - started, 3)}
        facts[side]["parameters"] = sum(weight.numel() for weight in model.network.parameters())
        if run.module.causal_key:
            facts[side]["state_bytes"] = state_after(model.config.core, model.description.max_length)
    warn_if_few(len(examples) if groups is None else len(set(names)), groups)
    differences = paired_differences(sides[0], sides[1], groups)
    length = {"max_length": converted.description.max_length} if run.module.causal_key else {}
    return {"examples": len(examples), **length, "models": facts, "differences": differences}
