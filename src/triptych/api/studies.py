"""Studies from Python. The command line calls `ablation_report` and `bench_report` too."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triptych.api.common import Place, Settings, as_a_command, as_folder
from triptych.errors import InputError, require

if TYPE_CHECKING:
    from triptych.studies.report import Report
    from triptych.studies.variants import Variant, Variation

ABLATION_SEEDS = 4, 10
"""An ablation starts with the first number of seeds, and gives an open comparison up to the second."""


def ablate(
    configs: Place | Sequence[Place],
    vary: Mapping[str, Sequence[Any]] | None = None,
    overrides: Settings | None = None,
    run_dir: Place | None = None,
    *,
    variants: Place | Mapping[str, Settings] | None = None,
    baseline: str | None = None,
    seeds: int | None = None,
    max_seeds: int | None = None,
    margin: float | None = None,
    tune: bool | Sequence[float] | None = None,
    match: bool | None = None,
    control: bool = False,
    sizes: Sequence[float] = (),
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

    with as_a_command():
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
            baseline=baseline,
            seeds=seeds,
            max_seeds=max_seeds,
            margin=margin,
            tune=tune,
            match=match,
            control=control,
            sizes=sizes,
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
    seeds: int | None,
    max_seeds: int | None,
    tune: bool | Sequence[float] | None,
    match: bool | None,
    sizes: Sequence[float],
    jobs: int | None,
    executor: str,
    slurm: Sequence[str],
    trust_code: bool,
    **design: Any,
) -> tuple[Report, Path]:
    """Runs or continues a study, and returns its report and the report's path, which has no suffix.

    With None, it tunes and matches unless the variants set the rate or the feed-forward size themselves. `design`
    holds the other fields of a `Design`, such as `split`.
    """
    from triptych._support.terminal import quieten_libraries
    from triptych.storage.config_files import find_config, named_configs
    from triptych.studies.variants import combine, overlaps, read_variants

    layers = named_configs([find_config(fspath(name)) for name in configs], trust_code)
    combined = combine(read_variants(variants) if isinstance(variants, Path) else variants, variations)

    # These import Lightning, which a mistake in the arguments above need not wait for.
    from triptych.studies.design import Design, seed_budget
    from triptych.studies.executors import choose_executor
    from triptych.studies.origin import Command
    from triptych.studies.plan import FEEDFORWARD, RATE
    from triptych.studies.study import run_ablation
    from triptych.studies.tuning import DEFAULT_FACTORS, factors_of

    quieten_libraries()
    options = {
        "config": [fspath(name) for name in configs],
        "variants": variants if isinstance(variants, Path) else None,
        "vary": [f"{key}={','.join(values)}" for key, values in variations],
        **design,
        "split": design["split"] != "validation" and design["split"],
        "match": None if match is None else str(match).lower(),
        **_shared_options(seeds, max_seeds, tune, sizes, run_dir, jobs, executor, slurm, trust_code),
    }
    in_python = [] if isinstance(variants, Path) else variants
    varied = {key: "" for variant in combined for key in variant.own | variant.varied}
    design |= seed_budget(seeds, max_seeds, ABLATION_SEEDS)
    design["tune"] = factors_of(not overlaps(RATE, varied) if tune is None else tune, DEFAULT_FACTORS)
    design["match"] = not overlaps(FEEDFORWARD, varied) if match is None else match
    return run_ablation(
        layers,
        combined,
        flags,
        choose_executor(executor, jobs, slurm),
        Design(**design, sizes=sizes),
        command=Command(name="ablate", options=options, overrides=flags, variants=in_python),
        run_dir=as_folder(run_dir),
        trust_code=trust_code,
    )


def bench(
    mechanisms: Any,
    overrides: Settings | None = None,
    run_dir: Place | None = None,
    *,
    suite: Place = "quick",
    tasks: Sequence[str] | None = None,
    baseline: str | type | None = None,
    seeds: int | None = None,
    max_seeds: int | None = None,
    tune: bool | Sequence[float] = True,
    sizes: Sequence[float] = (),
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

    with as_a_command():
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
            baseline=None if baseline is None else as_text("baseline", baseline),
            seeds=seeds,
            max_seeds=max_seeds,
            tune=tune,
            sizes=sizes,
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
    baseline: str | None,
    seeds: int | None,
    max_seeds: int | None,
    tune: bool | Sequence[float],
    sizes: Sequence[float],
    cost: bool,
    jobs: int | None,
    executor: str,
    slurm: Sequence[str],
    trust_code: bool,
) -> tuple[Report, Path]:
    """Runs or continues a bench, and returns its report and the report's path, which has no suffix.

    Where `tasks` or the seeds are None, `tune` is True or there are no `sizes`, the suite decides.
    """
    from triptych._support.terminal import quieten_libraries
    from triptych.studies.bench import run_bench
    from triptych.studies.design import Design, seed_budget
    from triptych.studies.executors import choose_executor
    from triptych.studies.origin import Command
    from triptych.studies.suite import Suite
    from triptych.studies.tuning import factors_of

    quieten_libraries()
    chosen = Suite.read(fspath(suite))
    budget = seed_budget(seeds, max_seeds, (chosen.seeds, chosen.max_seeds or chosen.seeds))
    options = {"suite": fspath(suite), "tasks": tasks and ",".join(tasks), "baseline": baseline, "no_cost": not cost}
    command = Command(
        name="bench",
        arguments=[entry for entry in mechanisms if isinstance(entry, str)],
        options=options | _shared_options(seeds, max_seeds, tune, sizes, run_dir, jobs, executor, slurm, trust_code),
        overrides=flags,
        variants=[entry for entry in mechanisms if not isinstance(entry, str)],
    )
    return run_bench(
        mechanisms,
        chosen if tasks is None else chosen.only(list(tasks)),
        flags,
        choose_executor(executor, jobs, slurm),
        Design(**budget, split="test", baseline=baseline, tune=factors_of(tune, chosen.tune), match=True, sizes=sizes),
        command=command,
        run_dir=as_folder(run_dir),
        cost=cost,
        trust_code=trust_code,
    )


def _shared_options(
    seeds: int | None,
    max_seeds: int | None,
    tune: bool | Sequence[float] | None,
    sizes: Sequence[float],
    run_dir: Place | None,
    jobs: int | None,
    executor: str,
    slurm: Sequence[str],
    trust_code: bool,
) -> dict[str, Any]:
    """Writes the options of every study as the command line takes them, for the report to quote."""
    factors = None if tune is None or tune is True else ",".join(f"{factor:.12g}" for factor in tune or [1])
    design: dict[str, Any] = {"seeds": seeds, "max_seeds": max_seeds, "tune": factors}
    design |= {"sizes": ",".join(f"{size:.12g}" for size in sizes) or None, "run_dir": as_folder(run_dir), "jobs": jobs}
    return design | {"executor": executor != "local" and executor, "slurm": list(slurm), "trust_code": trust_code}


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


def _require_no_failures(failures: Mapping[str, str], report: Path) -> None:
    if failures:
        trial, why = next(iter(failures.items()))
        raise InputError(f"{len(failures)} runs failed, and {report}.md reports the rest. {trial}: {why}")
