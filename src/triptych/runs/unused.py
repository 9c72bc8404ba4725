"""Settings that have no effect, given the other settings or the data. The user is told of each one that they set."""

import itertools
import logging
import re
from collections.abc import Callable
from functools import partial

from triptych._support.plugins import Plugin
from triptych.data.files.kinds import BINARY_TABLES, JSON_TABLES, WORKBOOKS
from triptych.data.loader import PlannedData
from triptych.data.options import USUAL_FRACTION
from triptych.errors import require
from triptych.runs.config import Config
from triptych.training.optimizer import takes
from triptych.training.unused_rules import Facts, Rule, needs, replaced_by_own_loss

logger = logging.getLogger(__name__)

_VALIDATING = "val_check_interval|check_val_every_n_epoch|num_sanity_val_steps"
_PARTS = ("core.attention", "core.feedforward_layer", "network", "loss", "optimizer")
_WEIGHT_DECAY = ", and weight decay is model.optimizer.weight_decay"
_WITH_NAMED_COLUMNS = (BINARY_TABLES | JSON_TABLES) - WORKBOOKS


def _not_taken(argument: str) -> Callable[[Facts], bool]:
    def holds(facts: Facts) -> bool:
        source = facts["model.optimizer.source"]
        return bool(source) and not takes(Plugin(source=source).find(), argument)

    return holds


RULES = [
    Rule(
        r"model\.optimizer\.muon_lr",
        lambda f: not (f["model.optimizer.source"] or f["model.optimizer.name"]).lower().endswith("muon"),
        "it needs --model.optimizer.name muon",
        refuses=True,
    ),
    Rule(
        r"model\.optimizer\.muon_lr",
        lambda f: f.settings.get("model.pretrained") and not f["model.core.attention.source"],
        "pretrained weights follow model.optimizer.pretrained_lr",
    ),
    needs(r"model\.optimizer\.decay", "model.optimizer.schedule", "wsd", hint=_WEIGHT_DECAY),
    needs(r"model\.optimizer\.pretrained_lr", "model.pretrained"),
    Rule(
        r"model\.optimizer\.(pretrained_lr|layer_decay)",
        lambda f: f.settings.get("model.frozen_layers") == "all",
        "model.frozen_layers is all",
    ),
    needs(r"model\.lora\.(alpha|dropout|targets)", "model.lora.rank"),
    needs(r"model\.probe_first", "model.pretrained"),
    needs(r"model\.output_bias", "model.pretrained"),
    Rule(
        r"model\.optimizer\.(pretrained_lr|layer_decay)",
        lambda f: f.settings.get("model.lora.rank"),
        "adapters learn at model.optimizer.lr",
    ),
    *(needs(rf"model\.{part}\.(args|layers|kinds|allow_leak)\b.*", f"model.{part}.source") for part in _PARTS),
    needs(r"model\.core\.(rotary_base|yarn_\w+)", "model.core.positions", "rotary"),
    needs(r"model\.core\.rotary_scaling", "model.core.yarn_factor"),
    needs(r"model\.core\.norm_bias", "model.core.norm", "layer"),
    Rule(r"model\.core\.qkv_bias", lambda f: f["model.core.bias"], "model.core.bias already gives every layer one"),
    Rule(r".*sha256", lambda f: True, "a run takes it from the file"),
    replaced_by_own_loss(r"model\.label_smoothing"),
    Rule(r"model\.optimizer\.name", lambda f: f["model.optimizer.source"], "its source replaces it", refuses=True),
    *(
        Rule(rf"model\.optimizer\.{key}", _not_taken(name), "model.optimizer.source does not take it", refuses=True)
        for key, name in {"betas": "betas", "epsilon": "eps", "weight_decay": "weight_decay"}.items()
    ),
    Rule(
        r"data\.(subset|test_split)",
        lambda f: not f.data.reader().source.versions or ":" in f["data.path"][2:],
        "it is for hub data sets",
    ),
    needs(r"data\.allow_seen", "model.pretrained"),
    needs(r"data\.vocabulary_size", "data.tokens", "subwords"),
    Rule(r"data\.sheet", lambda f: not f.suffixes & WORKBOOKS, "the data is not a workbook"),
    Rule(
        r"data\.quoting", lambda f: not re.search("[CT]SV", str(f.data.summary["layout"])), "the data is no CSV or TSV"
    ),
    Rule(r"data\.decimal", lambda f: "target" not in f.data.summary, "the label is no number to predict"),
    Rule(r"data\.encoding", lambda f: not f.reads_text, "the data has no text files"),
    Rule(r"data\.(header|(?!group)\w+_column)", lambda f: not f.data.summary["columns"], "the data is not a table"),
    Rule(r"data\.header", lambda f: f.suffixes <= _WITH_NAMED_COLUMNS, "this format always names its columns"),
    Rule(
        rf"checkpoint\.(monitor|patience)|trainer\.({_VALIDATING}|limit_val_batches)",
        lambda f: not f.data.has_validation,
        "so few examples get no validation split. To have one, set --data.min_validation 0",
    ),
    Rule(
        r"data\.min_validation",
        lambda f: (
            f.data.has_validation and ("validation" not in f.carved or f["data.validation_fraction"] != USUAL_FRACTION)
        ),
        "the data has a validation split, or data.validation_fraction asks for one",
    ),
    Rule(r"data\.validation_fraction", lambda f: "validation" not in f.carved, "the data has a validation split"),
    Rule(r"data\.test_fraction", lambda f: "test" not in f.carved, "the data has a test split"),
    Rule(r"data\.validation_fraction", lambda f: f.is_capped("validation"), "data.max_held_out allows fewer examples"),
    Rule(r"data\.test_fraction", lambda f: f.is_capped("test"), "data.max_held_out allows fewer examples"),
    Rule(r"data\.max_test", lambda f: "test" in f.carved, "the test split is carved, so data.max_held_out limits it"),
    Rule(r"data\.(max_held_out|group_column)", lambda f: not f.carved, "the data has all three splits"),
    Rule(
        r"data\.split_seed",
        lambda f: not (f.carved or f["data.max_train"] or f["data.max_test"]) and any(f.parts),
        "the data has all three splits",
    ),
    Rule(
        rf"checkpoint\.(monitor|patience)|trainer\.({_VALIDATING})",
        lambda f: f["trainer.limit_val_batches"] == 0 and not f["trainer.overfit_batches"],
        "trainer.limit_val_batches 0 turns validation off",
    ),
    Rule(
        r"checkpoint\.every_minutes",
        lambda f: f["trainer.enable_checkpointing"] is False,
        "trainer.enable_checkpointing is false",
    ),
    Rule(
        r"wandb\.(project|entity|name|group|tags|log_model)",
        lambda f: f["wandb.mode"] == "disabled" or f["trainer.logger"] is False,
        "wandb is turned off",
    ),
    Rule(r"trainer\.limit_(train|val)_batches", lambda f: f["trainer.overfit_batches"], "overfit_batches replaces it"),
    Rule(
        rf"trainer\.(max_epochs|max_steps|limit_\w+|{_VALIDATING})",
        lambda f: f["trainer.fast_dev_run"],
        "trainer.fast_dev_run replaces it",
    ),
    *(
        Rule(
            rf"trainer\.{limit}",
            partial(Facts.is_cut_short, limit=limit, by=by),
            f"the config's trainer.{by} ends the run sooner. To lift that, add --trainer.{by} -1",
        )
        for limit, by in itertools.permutations(("max_epochs", "max_steps"))
    ),
    Rule(
        r"model\.fsdp_reduce_once",
        lambda f: (
            "fsdp" not in str(f.settings.get("trainer.strategy", "fsdp")) or f["trainer.accumulate_grad_batches"] == 1
        ),
        "it needs --trainer.strategy fsdp2, and accumulated batches",
    ),
    Rule(r"trainer\.gradient_clip_algorithm", lambda f: not f["trainer.gradient_clip_val"], "clipping is turned off"),
    Rule(r"trainer\.limit_predict_batches", lambda f: True, "a run has no prediction stage"),
    Rule(r"trainer\.enable_autolog_hparams", lambda f: True, "a run logs its config itself"),
    Rule(r"trainer\.model_registry", lambda f: True, "a run keeps its model in its own folder", refuses=True),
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
