"""The commands as functions. Each imports what it needs when it is called, and raises InputError for bad input.

`train`, `evaluate`, `ablate` and `bench` turn Python values into flags. The work is done by `prepare_run`,
`prepare_evaluation`, `ablation_report` and `bench_report`, which the command line calls too.
"""

from __future__ import annotations

import inspect
import json
import logging
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triptych.errors import InputError, Interrupted, require

if TYPE_CHECKING:
    from torch import Tensor, nn

    from triptych.data.loader import PlannedData
    from triptych.evaluation.scorer import Scorer
    from triptych.inspection.activations import Replacement
    from triptych.models.predictor import Predictor
    from triptych.runs.config import Config
    from triptych.runs.evaluation_data import EvaluationData
    from triptych.runs.run import Run
    from triptych.studies.report import Report
    from triptych.studies.variants import Variant, Variation
    from triptych.training.module import TaskModule
    from triptych.views.interventions import LensView, PatchingView
    from triptych.views.view import AttentionView

Place = str | PathLike[str]
Settings = Mapping[str, Any]
"""Settings are nested or have dotted keys. Where one names a class or a task, the object itself will do."""


def train(
    config: Place | Settings | Sequence[Place | Settings],
    overrides: Settings | None = None,
    run_dir: Place | None = None,
    *,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Trains, or continues the run in `run_dir`, and returns the content of results.json.

    `config` is a preset, a file or a dict, or a list of those of which later ones override earlier ones.
    """
    with _as_a_command():
        name = Path(config).stem if isinstance(config, str | PathLike) else None
        return prepare_run(_parse(config, overrides, trust_code), run_dir, name).execute()


def prepare_run(config: Config, run_dir: Place | None, name: str | None) -> Run:
    """Checks and announces a run, which is then ready to execute. Without `run_dir`, `name` names a new folder."""
    from triptych.runs.run import Run

    run = Run(config, _folder(run_dir), name)
    if not run.trainer.is_global_zero:  # Rank 0 gives the notes and warnings for all ranks.
        logging.getLogger("triptych").setLevel(logging.ERROR)
    run.check()
    run.announce()
    return run


def build(
    config: Place | Settings | Sequence[Place | Settings],
    overrides: Settings | None = None,
    *,
    trust_code: bool = False,
) -> tuple[TaskModule[Any, Any], PlannedData]:
    """Builds a config's LightningModule and LightningDataModule, for a Trainer of your own.

    The seed of an earlier `lightning.seed_everything` takes the place of the config's, unless `overrides` give one.
    """
    from triptych._support.seeds import LIGHTNING_SEED
    from triptych.runs.unused import check_used

    with _as_a_command():
        seeded = {"seed_everything": int(os.environ[LIGHTNING_SEED])} if LIGHTNING_SEED in os.environ else {}
        parsed = _parse(config, {**seeded, **(overrides or {})}, trust_code)
        for key in sorted(parsed.flagged):
            is_used = key.startswith(("model.", "data.", "task", "seed_everything"))
            require(is_used, f"{key} has no effect in triptych.build: set it on your own Trainer.")
        check_used(parsed, data := parsed.build_data())
        return parsed.build_module(data), data


def evaluate(
    run: Place,
    overrides: Settings | None = None,
    *,
    task: str | None = None,
    device: str = "auto",
    batch_size: int | None = None,
    trust_code: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Scores a model, and returns what `triptych evaluate --json` prints.

    `overrides` are that command's `data.` and `model.core.` settings, and `options` are its other flags.
    """
    from triptych.runs.evaluation import evaluate_model
    from triptych.runs.python_settings import as_flags

    with _as_a_command():
        flags = as_flags(overrides or {})
        scorer, data = prepare_evaluation(
            run, flags, options, task=task, device=device, batch_size=batch_size, trust_code=trust_code
        )
        return json.loads(json.dumps(evaluate_model(scorer, data)))


def prepare_evaluation(
    run: Place,
    flags: Sequence[str],
    options: Mapping[str, Any],
    *,
    task: str | None,
    device: str,
    batch_size: int | None,
    trust_code: bool,
) -> tuple[Scorer[Any, Any], EvaluationData]:
    """Opens a model, and returns its scorer with the data to score. `options` are the scorer's, such as beam_size."""
    from triptych._support.terminal import quieten_libraries
    from triptych.runs.evaluation import build_scorer
    from triptych.runs.evaluation_data import EvaluationData
    from triptych.storage.run_folder import RunFolder

    quieten_libraries()
    for flag in flags:
        if flag.startswith("--") and not flag.startswith(("--data.", "--model.core.")):
            raise InputError(f"evaluate takes settings under data. and model.core., and not {flag[2:]}.")
    predictor = load(run, device, task=task, trust_code=trust_code)
    data = EvaluationData(RunFolder(Path(run).expanduser()), predictor, flags)
    return build_scorer(data, batch_size, **options), data


def ablate(
    configs: Place | Sequence[Place],
    vary: Mapping[str, Sequence[Any]] | None = None,
    overrides: Settings | None = None,
    run_dir: Place | None = None,
    *,
    variants: Place | Mapping[str, Settings] | None = None,
    seeds: int = 3,
    tune: bool | Sequence[float] = False,
    match: bool = False,
    control: bool = False,
    split: str = "validation",
    metric: str | None = None,
    jobs: int | None = None,
    executor: str = "local",
    slurm: Mapping[str, str | int | bool] | None = None,
    trust_code: bool = False,
) -> list[dict[str, Any]]:
    """Runs or continues a study, and returns the rows of its report.csv. The first values are the baseline's.

    `variants` is a file, or each variant's settings by its name. With `executor="slurm"`, `slurm` holds options of
    sbatch, such as {"time": "02:00:00", "exclusive": True}.
    """
    from triptych.runs.python_settings import as_flags, as_text, key_for, require_classes_as_written

    with _as_a_command():
        names, vary = [configs] if isinstance(configs, str | PathLike) else configs, vary or {}
        if not all(isinstance(values, list | tuple | range) for values in vary.values()):
            raise InputError("vary takes lists of values.")
        require_classes_as_written([vary, overrides, variants])
        variations = [
            (key_for(key, *values), [as_text(key, value) for value in values]) for key, values in vary.items()
        ]
        report, stem = ablation_report(
            names,
            Path(variants) if isinstance(variants, str | PathLike) else _variants(variants or {}),
            variations,
            as_flags(overrides or {}),
            run_dir=run_dir,
            seeds=seeds,
            tune=tune,
            match=match,
            control=control,
            split=split,
            metric=metric,
            jobs=jobs,
            executor=executor,
            slurm=_sbatch_options(slurm or {}),
            trust_code=trust_code,
        )
        _require_no_failures(report.failures, stem)
        return report.rows


def ablation_report(
    configs: Sequence[Place],
    variants: Path | Sequence[Variant],
    variations: Sequence[Variation],
    flags: Sequence[str],
    *,
    run_dir: Place | None,
    tune: bool | Sequence[float] | None,
    jobs: int | None,
    executor: str,
    slurm: Sequence[str],
    trust_code: bool,
    **design: Any,
) -> tuple[Report, Path]:
    """Runs or continues a study, and returns its report and the report's path, which has no suffix.

    `design` holds the other fields of a `Design`, such as `seeds`.
    """
    from triptych._support.terminal import quieten_libraries
    from triptych.storage.config_files import find_config, named_configs
    from triptych.studies.variants import combine, read_variants

    layers = named_configs([find_config(fspath(name)) for name in configs], trust_code)
    combined = combine(read_variants(variants) if isinstance(variants, Path) else variants, variations)

    # These import Lightning, which a mistake in the arguments above need not wait for.
    from triptych.studies.executors import choose_executor
    from triptych.studies.plan import Design
    from triptych.studies.study import run_ablation
    from triptych.studies.tuning import factors_of

    quieten_libraries()
    return run_ablation(
        layers,
        combined,
        flags,
        choose_executor(executor, jobs, slurm),
        Design(tune=factors_of(tune), **design),
        run_dir=_folder(run_dir),
        trust_code=trust_code,
    )


def bench(
    mechanisms: Any,
    overrides: Settings | None = None,
    run_dir: Place | None = None,
    *,
    suite: Place = "quick",
    tasks: Sequence[str] | None = None,
    seeds: int | None = None,
    tune: bool | Sequence[float] = True,
    cost: bool = True,
    jobs: int | None = None,
    executor: str = "local",
    slurm: Mapping[str, str | int | bool] | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Runs or continues `triptych bench`, and returns the content of its report.json.

    A mechanism is what the command takes, a class or function, or a dict of settings by name. Give one, or a list.
    """
    from triptych.runs.python_settings import as_flags, as_text, require_classes_as_written

    with _as_a_command():
        require_classes_as_written([mechanisms, overrides])
        given: list[str | Variant] = []
        for entry in mechanisms if isinstance(mechanisms, list | tuple) else [mechanisms]:
            given += _variants(entry) if isinstance(entry, Mapping) else [as_text("mechanisms", entry)]
        report, stem = bench_report(
            given,
            as_flags(overrides or {}),
            run_dir=run_dir,
            suite=suite,
            tasks=[tasks] if isinstance(tasks, str) else tasks,
            seeds=seeds,
            tune=None if tune is True else tune or (),
            cost=cost,
            jobs=jobs,
            executor=executor,
            slurm=_sbatch_options(slurm or {}),
            trust_code=trust_code,
        )
        _require_no_failures(report.failures, stem)
        return json.loads(stem.with_suffix(".json").read_bytes())


def bench_report(
    mechanisms: Sequence[str | Variant],
    flags: Sequence[str],
    *,
    run_dir: Place | None,
    suite: Place,
    tasks: Sequence[str] | None,
    seeds: int | None,
    tune: Sequence[float] | None,
    cost: bool,
    jobs: int | None,
    executor: str,
    slurm: Sequence[str],
    trust_code: bool,
) -> tuple[Report, Path]:
    """Runs or continues a bench, and returns its report and the report's path, which has no suffix.

    Where `tasks`, `seeds` or `tune` is None, the suite decides.
    """
    from triptych._support.terminal import quieten_libraries
    from triptych.studies.bench import run_bench
    from triptych.studies.executors import choose_executor
    from triptych.studies.suite import Suite

    quieten_libraries()
    chosen = Suite.read(fspath(suite))
    return run_bench(
        mechanisms,
        chosen if tasks is None else chosen.only(list(tasks)),
        flags,
        choose_executor(executor, jobs, slurm),
        seeds=seeds,
        tune=tune,
        run_dir=_folder(run_dir),
        cost=cost,
        trust_code=trust_code,
    )


def load(
    path: Place, device: str = "auto", *, task: str | None = None, trust_code: bool = False
) -> Predictor[Any, Any, Any]:
    """Opens a run folder, an exported folder, or a Hugging Face id or folder. Call the result on a list of inputs.

    `task` picks one of a joint run's models. `trust_code` allows importing the user's code that the model names.
    """
    from triptych.models.loading import load_predictor

    return load_predictor(path, device, task=task, trust_code=trust_code)


def attend(
    model: Predictor[Any, Any, Any], item: Any, *, layers: Collection[int] | None = None, **options: Any
) -> AttentionView:
    """Returns the attention of a loaded model on one input, to draw, save or show in a notebook.

    `layers` keeps only those, counted from 0. A translator also takes a `target` to follow, and a `prefix`.
    A language model takes `bos`.
    """
    from triptych.inspection.attention import inspect_attention
    from triptych.inspection.heads import with_scores
    from triptych.views.view import AttentionView

    with _inspecting(model, options):
        subject = model.subject(item, **options)
        return AttentionView(with_scores(inspect_attention(model, subject, layers=layers), model, subject))


def intervene(
    model: Predictor[Any, Any, Any] | nn.Module,
    read: str | Iterable[str] = (),
    replace: Mapping[str, Replacement] | None = None,
) -> AbstractContextManager[dict[str, list[Tensor]]]:
    """Returns a context in which a model's activations, with names such as decoder.5.heads.1, are read or replaced.

    The context collects those in `read`, one tensor for each call. A replacement is a number, a tensor or a function.
    """
    from triptych.inspection.activations import intervening
    from triptych.models.predictor import Predictor

    return intervening(model.network if isinstance(model, Predictor) else model, read, replace)


def patch(
    model: Predictor[Any, Any, Any],
    clean: Any,
    changed: Any,
    *,
    answer: str | None = None,
    against: str | None = None,
    parts: Collection[str] | None = None,
    span: int | None = None,
    **options: Any,
) -> PatchingView:
    """Measures how much of the clean input's answer each activation restores in the changed input."""
    from triptych.inspection.patching import PARTS, patch_activations
    from triptych.views.interventions import PatchingView

    parts = parts.lower().replace(",", " ").split() if isinstance(parts, str) else PARTS if parts is None else parts
    with _inspecting(model, options):
        first, second = model.questions([clean, changed], **options)
        found = patch_activations(model, first, second, answer=answer, against=against, parts=parts, span=span)
    return PatchingView(**vars(found))


def lens(
    model: Predictor[Any, Any, Any], item: Any, *, answer: str | None = None, against: str | None = None, **options: Any
) -> LensView:
    """Applies the logit lens to one input, and measures each head's direct share in the answer."""
    from triptych.inspection.lens import logit_lens
    from triptych.views.interventions import LensView

    with _inspecting(model, options):
        (subject,) = model.questions([item], **options)
        return LensView(**vars(logit_lens(model, subject, answer=answer, against=against)))


def head_scores(model: Predictor[Any, Any, Any]) -> dict[str, Tensor]:
    """Gives a language model's previous_token, duplicate_token and induction scores: (layers, heads), from 0 to 1."""
    from triptych.inspection.heads import pattern_scores

    with _inspecting(model, {}):
        scores = pattern_scores(model)
    require(scores, "These scores are for a language model that reads at least 7 tokens.")
    return scores


def _inspecting(model: Predictor[Any, Any, Any], options: dict[str, Any]) -> AbstractContextManager[None]:
    """Checks the arguments, and allows the gradients that a caller's inference mode would forbid."""
    import torch

    require(hasattr(model, "subject"), "Give a model as triptych.load returns it.")
    if unknown := options.keys() - inspect.signature(model.subject).parameters:
        raise InputError(f"{min(unknown)} does not apply to a model of the {model.task} task.")
    return torch.inference_mode(False)


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Shows progress as a command does, and leaves the process's warning filters and choice of kernels as they were."""
    import torch
    from lightning.pytorch.utilities.exceptions import MisconfigurationException

    from triptych._support.terminal import quieten_libraries, showing_messages

    with showing_messages(), warnings.catch_warnings():
        restore, is_deterministic = quieten_libraries(), torch.are_deterministic_algorithms_enabled()
        only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
        try:
            yield
        except MisconfigurationException as error:
            raise InputError(str(error)) from error
        except Interrupted as stop:
            raise KeyboardInterrupt("Stopped, and saved. Repeat the call to continue.") from stop
        finally:
            restore()
            torch.use_deterministic_algorithms(is_deterministic, warn_only=only_warns)


def _variants(named: Mapping[str, Settings]) -> list[Variant]:
    from triptych.runs.python_settings import as_flags
    from triptych.studies.variants import named_variant

    require(all(isinstance(own, Mapping) for own in named.values()), "Give each variant's settings by its name.")
    flags = {name: (flag.removeprefix("--").split("=", 1) for flag in as_flags(own)) for name, own in named.items()}
    return [named_variant(str(name), dict(pairs)) for name, pairs in flags.items()]


def _sbatch_options(slurm: Mapping[str, str | int | bool]) -> list[str]:
    """Writes each option as --slurm takes it: KEY=VALUE, or KEY alone for a switch."""
    given = dict(slurm)
    if given.get("requeue") is False:  # This is the only switch that is on unless it is turned off.
        given["no-requeue"] = True
    return [key if value is True else f"{key}={value}" for key, value in given.items() if value is not False]


def _folder(run_dir: Place | None) -> Path | None:
    return Path(run_dir).expanduser() if run_dir else None


def _require_no_failures(failures: Mapping[str, str], report: Path) -> None:
    if failures:
        trial, why = next(iter(failures.items()))
        raise InputError(f"{len(failures)} runs failed, and {report}.md reports the rest. {trial}: {why}")


def _parse(config: Any, overrides: Settings | None, trust_code: bool) -> Config:
    from triptych.runs.config import parse_config
    from triptych.runs.python_settings import as_flags, as_layer
    from triptych.storage.config_files import find_config, read_layer

    def layer(given: Place | Settings) -> dict[str, Any]:
        return as_layer(given) if isinstance(given, Mapping) else read_layer(find_config(fspath(given)), trust_code)

    layers = list(map(layer, config if isinstance(config, list | tuple) else [config]))
    return parse_config(layers, as_flags(overrides or {}), trust_code=trust_code)
