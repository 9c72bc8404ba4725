"""Settings that have no effect, given the other settings or the data. The user is told of each one that they set."""

import itertools
import logging
import math
import re
from functools import partial

from triptych._support.plugins import Plugin
from triptych.data.loader import PlannedData
from triptych.errors import require
from triptych.runs.config import Config
from triptych.runs.unused_data import DATA_RULES
from triptych.training.optimizer import takes
from triptych.training.run_length import limited_batches
from triptych.training.unused_rules import Facts, Rule, needs, replaced, turned_off

logger = logging.getLogger(__name__)

_WHEN_TO_VALIDATE = "val_check_interval|check_val_every_n_epoch|num_sanity_val_steps"
_VALIDATING = rf"checkpoint\.(monitor|patience|solved_at|plateau_\w+)|trainer\.({_WHEN_TO_VALIDATE})"
_PRETRAINED_RATES = r"model\.optimizer\.(pretrained_lr|layer_decay)"
_TRACKING = r"wandb\.(project|entity|name|group|tags|log_model)"
_WEIGHT_DECAY = ", and weight decay is model.optimizer.weight_decay"
_PARTS = ("core.attention", "core.feedforward_layer", "network", "loss", "optimizer")


def _learns_from_teacher_alone(facts: Facts) -> bool:
    return bool(facts.settings.get("model.teacher")) and facts["model.teacher_weight"] == 1


def _lacks_muon(facts: Facts) -> bool:
    return not (facts["model.optimizer.source"] or facts["model.optimizer.name"]).lower().endswith("muon")


def _is_all_pretrained(facts: Facts) -> bool:
    return bool(facts.settings.get("model.pretrained")) and not facts["model.core.attention.source"]


def _does_not_take(argument: str, facts: Facts) -> bool:
    source = facts["model.optimizer.source"]
    return bool(source) and not takes(Plugin(source=source).find(), argument)


def _ends_sooner(by: str, limit: str, facts: Facts) -> bool:
    """Tells whether the flag `limit` asks for a longer run than `by` allows, unless `by` is a flag too."""
    share = facts["trainer.overfit_batches"] or facts["trainer.limit_train_batches"] or 1.0
    per_epoch = math.ceil(limited_batches(len(facts.data.plan), share) / facts["trainer.accumulate_grad_batches"])
    steps = {"max_steps": facts["trainer.max_steps"], "max_epochs": per_epoch * (facts["trainer.max_epochs"] or 0)}
    is_only_flag = f"trainer.{limit}" in facts.flagged and f"trainer.{by}" not in facts.flagged
    return is_only_flag and 0 < steps[by] < steps[limit]


RULES = [
    Rule(r"model\.optimizer\.muon_lr", _lacks_muon, "it needs --model.optimizer.name muon", refuses=True),
    Rule(r"model\.optimizer\.muon_lr", _is_all_pretrained, "pretrained weights follow model.optimizer.pretrained_lr"),
    needs(r"model\.optimizer\.decay", "model.optimizer.schedule", "wsd", hint=_WEIGHT_DECAY),
    needs(r"model\.(optimizer\.pretrained_lr|probe_first|output_bias)", "model.pretrained"),
    Rule(
        r"data\.allow_seen",
        lambda f: not (f.settings.get("model.pretrained") or f.settings.get("model.teacher")),
        "it needs --model.pretrained or --model.teacher",
        refuses=True,
    ),
    needs(r"model\.teacher_\w+", "model.teacher"),
    turned_off(r"model\.teacher_(weight|temperature)", "model.teacher_target", "layers"),
    turned_off(r"model\.teacher_temperature", "model.teacher_target", "features"),
    Rule(r"model\.(label_smoothing|class_weights)", _learns_from_teacher_alone, "model.teacher_weight is 1"),
    turned_off(r"model\.core\.mixer_declines", "model.core.mixer", "softmax"),
    needs(r"checkpoint\.plateau_gain", "checkpoint.plateau_steps"),
    needs(r"model\.lora\.(alpha|dropout|targets)", "model.lora.rank"),
    *(needs(rf"model\.{part}\.(args|layers|kinds|allow_leak)\b.*", f"model.{part}.source") for part in _PARTS),
    needs(r"model\.core\.(rotary_base|yarn_\w+)", "model.core.positions", "rotary"),
    needs(r"model\.core\.rotary_scaling", "model.core.yarn_factor"),
    needs(r"model\.core\.norm_bias", "model.core.norm", "layer"),
    needs(r"data\.vocabulary_size", "data.tokens", "subwords"),
    replaced(r"model\.label_smoothing", "model.loss.source", refuses=True),
    replaced(r"model\.optimizer\.name", "model.optimizer.source", refuses=True),
    replaced(r"model\.core\.qkv_bias", "model.core.bias"),
    replaced(_PRETRAINED_RATES, "model.lora.rank"),
    replaced(r"trainer\.limit_(train|val)_batches", "trainer.overfit_batches"),
    replaced(rf"trainer\.(max_epochs|max_steps|limit_\w+|{_WHEN_TO_VALIDATE})", "trainer.fast_dev_run"),
    turned_off(_PRETRAINED_RATES, "model.frozen_layers", "all"),
    turned_off(_VALIDATING, "trainer.limit_val_batches", 0),
    turned_off(r"checkpoint\.every_minutes", "trainer.enable_checkpointing", False),
    turned_off(_TRACKING, "wandb.mode", "disabled"),
    turned_off(_TRACKING, "trainer.logger", False),
    turned_off(r"trainer\.gradient_clip_algorithm", "trainer.gradient_clip_val", 0, None),
    turned_off(r"model\.fsdp_reduce_once", "trainer.accumulate_grad_batches", 1),
    Rule(r"model\.fsdp_reduce_once", lambda f: "fsdp" not in str(f["trainer.strategy"]), "it is for FSDP2"),
    Rule(r".*sha256", bool, "a run takes it from the file"),
    Rule(r"trainer\.limit_predict_batches", bool, "a run has no prediction stage"),
    Rule(r"trainer\.enable_autolog_hparams", bool, "a run logs its config itself"),
    Rule(r"trainer\.model_registry", bool, "a run keeps its model in its own folder", refuses=True),
    *(
        Rule(rf"model\.optimizer\.{key}", partial(_does_not_take, name), "its source does not take it", refuses=True)
        for key, name in {"betas": "betas", "epsilon": "eps", "weight_decay": "weight_decay"}.items()
    ),
    *(
        Rule(
            rf"trainer\.{limit}",
            partial(_ends_sooner, by, limit),
            f"the config's trainer.{by} ends the run sooner. To lift that, add --trainer.{by} -1",
        )
        for limit, by in itertools.permutations(("max_epochs", "max_steps"))
    ),
    Rule(
        rf"{_VALIDATING}|trainer\.limit_val_batches",
        lambda f: not f.data.has_validation,
        "so few examples get no validation split. To have one, set --data.min_validation 0",
    ),
    *DATA_RULES,
]


def unused_settings(config: Config, data: PlannedData) -> dict[str, Rule]:
    """Finds the settings that the user's flags or own configs changed, and that have no effect."""
    settings, defaults = config.flat, config.defaults
    found = {}
    for key in settings:
        if not _is_among(key, config.flagged | config.written) or settings[key] == defaults.get(key):
            continue
        name, facts = config.spec.module_type.in_context(key, Facts(settings, data, config.flagged))
        rules = [*facts.data.spec.module_type.unused_rules, *RULES]
        if rule := next((rule for rule in rules if re.fullmatch(rule.keys, name) and rule.holds(facts)), None):
            found[key] = rule
    return found


def check_used(config: Config, data: PlannedData, *, may_refuse: bool = True) -> None:
    """A config file may serve several recipes, so only a flag is ever refused."""
    for key, rule in unused_settings(config, data).items():
        message = f"{key} has no effect: {rule.reason}."
        require(not (may_refuse and rule.refuses and _is_among(key, config.flagged)), f"{message} Or leave it out.")
        logger.warning(message)


def _is_among(key: str, names: frozenset[str]) -> bool:
    return any(f"{key}.".startswith(f"{name}.") for name in names)
