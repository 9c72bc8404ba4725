"""Plans a study's arms, and checks each before anything trains."""

import hashlib
import itertools
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from triptych.core import Mixer, ShortConvolution
from triptych.core.mixers import args_for, find_mixer
from triptych.errors import InputError, listing, require
from triptych.evaluation.scorer import Metric
from triptych.runs.config import Config, parse_config
from triptych.runs.run import Run
from triptych.runs.shared_start import NO_DIFFERENCES, differences, has_other_layers
from triptych.runs.unused import unused_settings
from triptych.storage.config_files import flatten
from triptych.studies.arms import Arm, naming_variant_in_errors
from triptych.studies.design import Design, rungs
from triptych.studies.matching import count_parameters, is_matched, matched
from triptych.studies.variants import Variant, applicable, overlaps
from triptych.training.run_length import limited_batches
from triptych.training.unused_rules import Rule

logger = logging.getLogger(__name__)

CONTROL = Variant("control", own_label="control: no mixing", is_control=True)
RATE, FEEDFORWARD = "model.optimizer.lr", "model.core.feedforward"
_WIDEST_SHARE = 0.1
_MIXER_ARGS = "model.core.mixer_args"


def plan_study(
    configs: dict[str, dict[str, Any]],
    variants: Sequence[Variant],
    overrides: Sequence[str],
    folder: Path,
    design: Design,
    *,
    trust_code: bool = False,
    trains_here: bool = True,
) -> list[Arm]:
    """Checks every config with every variant, before anything trains."""
    design.require_few_runs(len(configs) * len(rungs(design.sizes)) * (len(variants) + design.control))
    require_not_overridden(overrides, variants, design)
    arms = []
    for (name, content), size in itertools.product(configs.items(), rungs(design.sizes)):
        planner = Planner(name, [content], overrides, folder, design, trust_code, trains_here, size)
        parsed = share_mixer_args([(variant, planner.parse(variant)) for variant in variants])
        # Dropping arguments may have made one variant of several.
        planned = [planner.add(*pair) for pair in {pair[0].name: pair for pair in parsed}.values()]
        if design.control:
            planned.append(planner.add_control())
        planner.warn_of_unused_settings()
        arms += baseline_first(planned, design.baseline)
    return arms


def margins_for(metrics: Sequence[Metric], margin: float | None) -> dict[str, float]:
    """Declares a margin for each metric. Reports show accuracy in percent, so one that seems meant so is refused."""
    if margin is None:
        return {}
    for metric in metrics:
        require(
            not metric.is_share or margin < _WIDEST_SHARE,
            f"A margin of {margin:g} in {metric.name} is {100 * margin:g} points. It is given as a share, below "
            f"{_WIDEST_SHARE}: one point is 0.01.",
        )
    return {metric.name: margin for metric in metrics}


def baseline_first(arms: Sequence[Arm], name: str | None) -> list[Arm]:
    """Orders one config's arms. Their sizes and starts still follow the first that was planned, so runs are reused."""
    named = [arm for arm in arms if name in (None, arm.variant.name, arm.variant.label)]
    require(named, f"--baseline takes one of {listing([arm.variant.name for arm in arms], 30)}, not {name!r}.")
    return [named[0], *(arm for arm in arms if arm is not named[0])]


def require_not_overridden(overrides: Sequence[str], variants: Sequence[Variant], design: Design) -> None:
    for key in [match[1] for flag in overrides if (match := re.match(r"--([^=+]+)", flag))]:
        require(key != "trainer.default_root_dir", f"--{key} does not place a study: use --run_dir.")
        require(key != "size" or not design.sizes, "--size would be overridden by --sizes: drop one of the two.")
        for variant in variants:
            if any(f"{key}.".startswith(f"{varied}.") for varied in variant.varied):
                raise InputError(
                    f"--{key} would be overridden in every run, since --vary sets it: drop one of the two."
                )
            if any(f"{key}.".startswith(f"{own}.") for own in variant.own):
                raise InputError(f"--{key} would be overridden, since {variant.name} sets it: drop one of the two.")
    for variant in variants:
        settings = variant.own | variant.varied
        require("size" not in settings, f"{variant.name} sets size, but variants are compared at one: use --sizes.")
        require(
            not (design.tune and overlaps(RATE, settings)),
            f"{variant.name} sets model.optimizer.lr, and every variant must get the same search for that: drop it.",
        )
        require(
            not (design.match and overlaps(FEEDFORWARD, settings)),
            f"{variant.name} sets model.core.feedforward, which is how parameters are matched: drop it.",
        )


def share_mixer_args(parsed: Sequence[tuple[Variant, Config]]) -> list[tuple[Variant, Config]]:
    """Drops from each variant the `mixer_args` that only other variants take.

    One that no variant takes stays, so that it is refused later.
    """
    taken = [{name for entry in c.core.mixers for name in args_for(find_mixer(entry), c.core)} for _, c in parsed]
    shared = []
    for (variant, config), own in zip(parsed, taken, strict=True):
        others = set().union(*taken) - own
        others = {name for name in others if not overlaps(f"{_MIXER_ARGS}.{name}", variant.own)}
        kept = {name: value for name, value in config.core.mixer_args.items() if name not in others}
        if kept != config.core.mixer_args:
            gone = [f"{_MIXER_ARGS}.{name}" for name in others] + [_MIXER_ARGS] * (not kept)
            variant, config = variant.without(gone), config.with_core(mixer_args=kept)
        shared.append((variant, config))
    return shared


@dataclass
class Planner:
    """Plans the variants of one config, of which the first is the baseline."""

    task: str
    layers: Sequence[dict[str, Any]]
    overrides: Sequence[str]
    study: Path
    design: Design
    trust_code: bool = False
    trains_here: bool = True
    """If this is False, runs are checked on one CPU, since a cluster's login node lacks their devices."""
    size: float | None = None

    def __post_init__(self) -> None:
        self.arms: list[Arm] = []
        self._unused: dict[str, Rule] | None = None
        """Holds the settings that have no effect in any variant so far."""
        self._layouts: dict[str, dict[str, Any]] = {}
        """Maps each layout, a list of weights' names and shapes, to the settings of the first variant that has it."""

    @property
    def name(self) -> str:
        """Size 1 has the task's own name, so that a study which gains sizes keeps its runs."""
        return self.task if self.size in (None, 1) else f"{self.task}-size-{self.size:g}"

    def parse(self, variant: Variant) -> Config:
        flags = [*self.overrides, *variant.flags, *([f"--size={self.size}"] if self.size else [])]
        with naming_variant_in_errors(self.name, variant):
            config = parse_config(self.layers, flags, trust_code=self.trust_code)
        on_cpu = {} if self.trains_here else {"accelerator": "cpu", "devices": 1}
        return replace(config, trainer=config.trainer | on_cpu)

    def add(self, variant: Variant, config: Config) -> Arm:
        design = self.design
        with naming_variant_in_errors(self.name, variant):
            (run := Run(config)).check()
            require(run.data.has_validation, "a study needs a validation split: set --data.min_validation 0.")
            can_match = design.match and self.arms and not config.settings["model"].get("pretrained")
            if can_match and (other := matched(config, run.data, self.arms[0].parameters)):
                (run := Run(other)).check()
            config = run.config  # It has the number of epochs that the data decides.
            for arm in self.arms:
                is_twin = identity(arm.config.settings) == identity(config.settings)
                require(not is_twin, f"it is the same run as {arm.variant.name}: drop one of them.")
                require(arm.variant.name != variant.name, "another variant has its name.")
                require(
                    arm.variant.label != variant.label, f"{arm.variant.name} too would be shown as {variant.label}."
                )
            compared, tuned_by = self._metrics(run)
        unused = unused_settings(config, run.data)
        self._unused = unused if self._unused is None else {key: unused[key] for key in self._unused.keys() & unused}
        arm = Arm(
            config_name=self.name,
            task=self.task,
            size=self.size,
            variant=variant,
            config=config,
            folder=self.study / self.name / _folder_name(variant.name),
            group=self.study.resolve().name,
            compared=self.arms[0].compared if self.arms else compared,
            metrics=run.module.metrics,
            tuned_by=tuned_by,
            fingerprint=run.data.summary["fingerprint"],
            scored_part=_scored_part(run, design.split),
            parameters=count_parameters(run.module),
            start_like=self._start_like(run),
            layers=frozenset(map(type, run.module.network.modules())),
            has_own_convolution=_has_own_convolution(run),
            margins=margins_for(compared, design.margin),
        )
        self.arms.append(arm)
        if design.match and not is_matched(arm.parameters, target := self.arms[0].parameters):
            logger.warning(f"{arm.name}: no feed-forward size brings its {arm.parameters:,} parameters to {target:,}.")
        return arm

    def add_control(self, variant: Variant = CONTROL) -> Arm:
        """Adds the control, which is the baseline with no mixing between tokens."""
        first = self.arms[0]
        require(
            getattr(first.config.model, "pooling", None) != "cls",
            f"In {self.name}, the control's class token would see no input: set --model.pooling mean.",
        )
        settings = first.variant.own | first.variant.varied | {"model.core.attention.source": "null"}
        config = self.parse(Variant(variant.name, applicable(settings)))
        config = config.with_core(mixer="none", mixer_args={}, mixer_sha256=None, window=None)
        return self.add(variant, config)

    def warn_of_unused_settings(self) -> None:
        for key, rule in (self._unused or {}).items():
            logger.warning(f"{self.name}: {key} has no effect: {rule.reason}.")

    def _metrics(self, run: Run) -> tuple[list[Metric], Metric]:
        """Returns the metrics to compare, and the one that chooses a learning rate."""
        design, trainer, names = self.design, run.config.trainer, {metric.name: metric for metric in run.module.metrics}
        require(design.metric is None or design.metric in names, f"--metric must be one of {', '.join(names)}.")
        limit = "limit_test_batches" if design.split == "test" else "limit_val_batches"
        require(trainer[limit] != 0, f"trainer.{limit} is 0, so --split {design.split} has nothing to compare.")
        if design.tune:
            require(
                trainer["limit_val_batches"] != 0,
                "trainer.limit_val_batches is 0, so no rate can be chosen: add --tune 1.",
            )
            require(
                run.config.model.optimizer.lr, "model.optimizer.lr is 0, and so is every multiple of it: add --tune 1."
            )
        if design.metric is None:
            return [names[name] for name in run.module.main_metrics or [run.monitored.name]], run.monitored
        chosen = names[design.metric]
        chosen.require_direction()
        require(design.split == "test" or not chosen.test_only, f"Only the test has {chosen.name}: add --split test.")
        return [chosen], run.monitored

    def _start_like(self, run: Run) -> list[str] | None:
        weights = run.module.network.state_dict()
        layout = str([(name, weight.shape) for name, weight in weights.items() if ".step." not in name])
        earlier = [differences(settings, run.config.settings) for settings in self._layouts.values()]
        self._layouts.setdefault(layout, run.config.settings)
        if layout != next(iter(self._layouts)):
            return earlier
        # With the baseline's layout and the built-in layers, a variant draws the baseline's weights by itself.
        given = run.config.settings["model"]["start_like"]
        return given or ([NO_DIFFERENCES] if has_other_layers(run.config.core) else None)


def _has_own_convolution(run: Run) -> bool:
    mixers = (part for part in run.module.network.modules() if isinstance(part, Mixer))
    return any(isinstance(part, ShortConvolution) for mixer in mixers for part in mixer.modules())


def _scored_part(run: Run, split: str) -> str:
    trainer, ranks = run.trainer, run.trainer.world_size
    limit = trainer.limit_test_batches if split == "test" else trainer.limit_val_batches
    is_scored: dict[tuple[str, int], bool] = {}
    for rank in range(ranks):
        shards = run.data.evaluation_shards(split, rank, ranks)
        count = limited_batches(len(shards), limit)
        for number, shard in enumerate(shards):
            is_scored |= {(shard.task, row): number < count for row in shard.rows.tolist() if shard.scale}
    mask = bytes(is_scored[place] for place in sorted(is_scored))
    return "" if all(mask) else hashlib.sha256(mask).hexdigest()[:16]


def identity(settings: dict[str, Any]) -> str:
    return json.dumps(applicable(flatten(settings)), sort_keys=True)


def _folder_name(variant: str) -> str:
    """Returns the variant's name if every file system accepts it, and otherwise a readable part of it with a hash."""
    name = variant.replace(", ", ",")
    if re.fullmatch(r"[a-z0-9_=,.+-]{1,100}", name) and name.strip("."):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_=,.+-]+', '-', name)[-60:]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
