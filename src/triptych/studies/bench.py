"""`triptych bench` compares mechanisms with a baseline and the control on a suite of tasks."""

import hashlib
import inspect
import itertools
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from triptych.core.mixers import find_mixer
from triptych.errors import InputError, require
from triptych.registry import code_in, set_code
from triptych.runs.continuation import leaves_results_alone
from triptych.storage.config_files import flatten
from triptych.storage.run_folder import RunFolder
from triptych.studies.arms import Arm
from triptych.studies.cost import Cost, measure_costs, state_after
from triptych.studies.design import Design, rungs
from triptych.studies.executors import Executor
from triptych.studies.mechanisms import (
    BASELINE,
    CONTROL,
    check_mechanism,
    find_mechanisms,
    fitted,
    known_mechanisms,
    with_baseline,
)
from triptych.studies.origin import Command, without_folders
from triptych.studies.plan import Planner, baseline_first, margins_for, require_not_overridden, share_mixer_args
from triptych.studies.records import Record, titled
from triptych.studies.report import Report
from triptych.studies.study import Study, study_folder
from triptych.studies.suite import Suite
from triptych.studies.variants import Variant, applicable

logger = logging.getLogger(__name__)

DEFAULT_FOLDER = Path("runs", "bench")
_TRAINING_CODE = ("core", "nn", "data", "storage", "pretrained", "models", "evaluation", "training", "runs", "tasks")


def run_bench(
    given: Sequence[str | Variant],
    suite: Suite,
    overrides: Sequence[str],
    executor: Executor,
    design: Design,
    *,
    command: Command,
    run_dir: Path | None = None,
    cost: bool = True,
    trust_code: bool = False,
) -> tuple[Report, Path]:
    """Trains what is left to train, and returns the report with its path, which has no suffix.

    Softmax sets every mechanism's size and start, whichever is the baseline, so that their runs serve again.
    """
    require(given, "Give at least one mechanism.")
    known, folder = known_mechanisms(), study_folder(run_dir or DEFAULT_FOLDER)
    mechanisms, baseline = with_baseline(given, design.baseline)
    if design.baseline and len(mechanisms) > len(find_mechanisms(given)):  # It keeps its row under another baseline.
        command = replace(command, arguments=[design.baseline, *command.arguments])
    ladders = [(name, size) for name, task in suite.tasks.items() for size in rungs(design.sizes or task.sizes)]
    design.require_few_runs(len(ladders) * (2 + len(mechanisms)))
    sizes = {size for _, size in ladders if size}
    require_not_overridden(overrides, [known[BASELINE], *mechanisms], replace(design, sizes=list(sizes)))
    logger.info("Checking every mechanism on every task")
    arms, refusals = list[Arm](), dict[str, list[str]]()
    for name, size in ladders:
        layers = suite.layers(name, trust_code)
        planner = Planner(name, layers, overrides, folder, design, trust_code, executor.trains_here, size)
        _plan_task(planner, suite, known[BASELINE], mechanisms, refusals)
        planner.add_control(replace(known[CONTROL], is_control=True))
        planner.warn_of_unused_settings()
        if any(arm.variant.name == baseline for arm in planner.arms):
            arms += baseline_first([_in_suite(arm, suite, planner.arms[0]) for arm in planner.arms], baseline)
    for variant in mechanisms:
        if not (own := [arm for arm in arms if arm.variant.name == variant.name]):
            raise InputError((refusals.get(variant.name) or refusals[baseline])[0])
        check_mechanism(variant, own[0].config)
    notes = [f"Not run: {why}" for reasons in refusals.values() for why in reasons]
    notes += dict.fromkeys(note for arm in arms for note in _adaptations(arm, arms))
    for note in notes:
        logger.warning(note)
    study = Study(arms, design, executor, folder)
    with RunFolder(folder).lock():
        records = [_described(*pair, suite) for pair in zip(study.run(), arms, strict=True)]
        costs = _costs(arms, suite) if cost else {}
        notes += ["Costs are those of the blocks at the smallest size."] * bool(costs and sizes)
        notes = [suite.note, f"Every run has {' '.join(overrides)}." * bool(overrides), *notes]
        notes = [without_folders(note) for note in notes if note]
        report = Report("Verdicts", records, study.failures, costs, notes, origin=study.origin(command))
        study.publish(report, folder / "report")
    return report, folder / "report"


def _plan_task(
    planner: Planner, suite: Suite, baseline: Variant, mechanisms: Sequence[Variant], refusals: dict[str, list[str]]
) -> None:
    """Plans one task's arms. A mechanism that the task refuses, such as a decoder's in an encoder, is skipped."""
    plain = planner.parse(replace(baseline, own={}))
    require(
        plain.core.mixer == BASELINE and not plain.core.attention.source,
        f"The task {planner.name} must have plain softmax, as the baseline that each mechanism changes. Give any other "
        "mixer or step as a mechanism.",
    )
    parsed = [(baseline, plain)]
    for variant in mechanisms:
        try:
            parsed.append((variant, planner.parse(variant)))
        except InputError as error:
            refusals.setdefault(variant.name, []).append(str(error))
    for variant, config in share_mixer_args(parsed):
        try:
            planner.add(variant, fitted(variant, config, suite.tasks[planner.task].without_rotary))
        except InputError as error:
            if variant.name == BASELINE:
                raise
            refusals.setdefault(variant.name, []).append(str(error))


def _in_suite(arm: Arm, suite: Suite, baseline: Arm) -> Arm:
    """Makes an arm independent of other mechanisms, and names its folder after everything that decides its results.

    So its runs serve any later command, and an edit to a class or a setting starts new runs beside the old ones.
    """
    metrics, task = {metric.name: metric for metric in baseline.metrics}, suite.tasks[arm.task]
    for name in task.metrics:
        require(name in metrics, f"The suite's task {arm.task} has no metric {name}, only {', '.join(metrics)}.")
        metrics[name].require_direction()
    settings = json.loads(json.dumps(arm.config.settings))
    for key, plugin in code_in(settings).items():
        version = f"{plugin.sha256}{plugin.imports_sha256() or ''}"
        set_code(settings, key, plugin.symbol, version)  # Its file may move.
    decisive = {key: value for key, value in applicable(flatten(settings)).items() if not leaves_results_alone(key)}
    start_like = arm.start_like and arm.start_like[:1]
    digest = hashlib.sha256(json.dumps([decisive, start_like, arm.fingerprint, _code_of(arm)], sort_keys=True).encode())
    folder = arm.folder.with_name(f"{arm.folder.name}-{digest.hexdigest()[:8]}")
    compared = [metrics[name] for name in task.metrics] or arm.compared
    margins = margins_for(compared, task.margin)
    return replace(
        arm, folder=folder, start_like=start_like, compared=compared, margins=margins, is_judged=task.verdicts
    )


def _code_of(arm: Arm) -> str:
    """Hashes Triptych's own training code, without the mixers that this arm does not use."""
    mixers = Path(inspect.getfile(find_mixer)).parent
    used = {
        Path(inspect.getfile(kind))
        for layer in arm.layers
        for kind in layer.__mro__
        if kind.__module__.startswith("triptych.")
    }
    used.add(mixers / "__init__.py")
    package = mixers.parents[1]
    files = [file for part in _TRAINING_CODE for file in (package / part).rglob("*.py")]
    texts = (file.read_text(encoding="utf-8") for file in sorted(files) if file.parent != mixers or file in used)
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def _adaptations(arm: Arm, arms: Sequence[Arm]) -> list[str]:
    baseline = next(other for other in arms if (other.config_name, other.variant.name) == (arm.config_name, BASELINE))
    positions = arm.config.core.positions
    if positions == baseline.config.core.positions or "model.core.positions" in arm.variant.own:
        return []
    return [f"{arm.variant.label} does not take rotary positions, so on {arm.task} it has {positions}."]


def _described(record: Record, arm: Arm, suite: Suite) -> Record:
    task = suite.tasks[arm.task]
    return replace(
        record,
        title=titled(task.title or arm.task, arm.size),
        description=task.description or record.description,
        table=task.table,
        must_see_attention=task.must_see_attention,
        state_bytes=task.state_at and state_after(arm.config.core, task.state_at),
    )


def _costs(arms: Sequence[Arm], suite: Suite) -> dict[str, Cost]:
    """Measures costs on the smallest blocks of the task with the most mechanisms. No run is training by now."""
    logger.info("Measuring costs. Keep the machine idle.")
    configs = (list(own) for _, own in itertools.groupby(arms, lambda arm: arm.config_name))
    chosen = max(configs, key=lambda own: (len(own), own[0].task == suite.cost_task))
    is_on_gpu = torch.cuda.is_available() and chosen[0].config.settings["trainer"]["accelerator"] != "cpu"
    cores = {arm.variant.label: arm.config.core for arm in chosen}
    return measure_costs(cores, sorted(suite.cost_lengths), torch.device("cuda" if is_on_gpu else "cpu"))
