"""Takes a study from its plan to its report."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from triptych.errors import InputError
from triptych.runs.loggers import log_report
from triptych.storage.run_folder import RunFolder
from triptych.studies.audit import departures, device_notes
from triptych.studies.executors import Executor
from triptych.studies.formats import write_report
from triptych.studies.plan import Arm, Design, Trial, plan_study
from triptych.studies.process import has_diverged
from triptych.studies.records import Record, read_scores, record_arm
from triptych.studies.report import Report
from triptych.studies.tuning import Search, choose_rate, search_trials
from triptych.studies.variants import Variant
from triptych.studies.verdicts import rematches_due

logger = logging.getLogger(__name__)


def run_ablation(
    configs: dict[str, dict[str, Any]],
    variants: Sequence[Variant],
    overrides: Sequence[str],
    executor: Executor,
    design: Design,
    *,
    run_dir: Path | None,
    trust_code: bool,
) -> tuple[Report, Path]:
    """Trains what is left to train, and returns the report with its path, which has no suffix."""
    names = ["variants"] * bool(variants[0].own_name) + [key.rpartition(".")[2] for key in variants[0].keys]
    folder = study_folder(run_dir or Path("runs", f"ablate-{'-'.join(names)}"))
    logger.info("Checking every combination")
    checks = {"trust_code": trust_code, "trains_here": executor.trains_here}
    arms = plan_study(configs, variants, overrides, folder, design, **checks)
    study = Study(arms, design, executor, folder)
    with RunFolder(folder).lock():
        notes = [f"Every run has {' '.join(overrides)}."] * bool(overrides)
        report = Report("Ablation", study.run(), study.failures, notes=notes)
        study.publish(report, stem := folder / ("report" if design.split == "validation" else "test-report"))
    return report, stem


def study_folder(folder: Path) -> Path:
    if RunFolder(folder).config.exists():
        raise InputError(f"{folder} holds a single run: choose another --run_dir for a study.")
    return folder


class Study:
    """Trains a study's arms, after checking the runs that its folder already holds. A signal raises `Interrupted`."""

    def __init__(self, arms: Sequence[Arm], design: Design, executor: Executor, folder: Path) -> None:
        self.arms, self.design, self.executor, self.folder = arms, design, executor, folder
        self.failures: dict[str, str] = {}
        """Maps each failed run to the cause and the path of its log."""
        self._searched = {arm: search_trials(arm, design.tune) for arm in arms}
        self._trials = {arm: [] if design.tune else list(map(arm.trial, range(design.seeds))) for arm in arms}
        self._searches: dict[Arm, Search] = {}

    def run(self) -> list[Record]:
        """Trains every run, and returns a record for each arm. The caller must hold the folder's lock."""
        if self.design.tune:
            self._search()
        # Seeds vary slowest, so that a study which is cut short has a little of everything.
        by_seed = itertools.chain.from_iterable(itertools.zip_longest(*self._trials.values()))
        self.failures |= self._train([trial for trial in by_seed if trial])
        groups = itertools.groupby(self.arms, lambda arm: arm.config_name)
        return self._with_rematches([record for _, arms in groups for record in self._records(list(arms))])

    def publish(self, report: Report, stem: Path) -> None:
        for warning in [*report.warnings, *report.cost_notes]:
            logger.warning(warning)
        write_report(report, stem)
        log_report(stem, report.rows, [trial.settings for trials in self._trials.values() for trial in trials])

    def _train(self, trials: Sequence[Trial]) -> dict[str, str]:
        failures = self.executor.run(trials, self.folder) if trials else {}
        return failures | departures([trial for trial in trials if trial.name not in failures])

    def _train_allowing_divergence(self, trials: Sequence[Trial]) -> dict[str, str]:
        """Returns every failure. Diverging at a rate is a result, so only other failures count against the study."""
        failures = self._train(trials)
        diverged = {trial.name for trial in trials if has_diverged(trial.folder.path)}
        self.failures |= {name: why for name, why in failures.items() if name not in diverged}
        return failures

    def _search(self) -> None:
        logger.info("Searching for each variant's learning rate")
        self._train_allowing_divergence([trial for trials in self._searched.values() for trial in trials.values()])
        for arm, trials in self._searched.items():
            if any(trial.name in self.failures for trial in trials.values()):
                continue
            search = self._searches[arm] = choose_rate(arm, trials)
            if search.best is None:
                self.failures[arm.name] = f"It diverged at every learning rate: lower --tune. See {arm.folder}."
            else:
                self._trials[arm] = self._new_seeds(arm, search.best)
        logger.info("Training each variant at its best rate, with new seeds")

    def _new_seeds(self, arm: Arm, rate: float) -> list[Trial]:
        return [arm.trial(1 + number, rate) for number in range(self.design.seeds)]

    def _with_rematches(self, records: list[Record]) -> list[Record]:
        arms = {(arm.config_name, arm.variant.name): arm for arm in self.arms}
        due = {(arms[loser.config, loser.variant], rate): loser for loser, rate in rematches_due(records)}
        trials = {key: self._new_seeds(*key) for key in due}
        if due:
            logger.info("Training the losers of clear comparisons again, at the winners' rates")
        failures = self._train_allowing_divergence(list(itertools.chain.from_iterable(trials.values())))
        for (arm, rate), loser in due.items():
            finished = [trial for trial in trials[arm, rate] if trial.name not in failures]
            loser.rematches[rate] = read_scores(arm, finished, self.design.split)
        return records

    def _records(self, arms: list[Arm]) -> list[Record]:
        finished = {arm: [trial for trial in self._trials[arm] if trial.name not in self.failures] for arm in arms}
        notes = device_notes({arm.variant.name: trials for arm, trials in finished.items()})
        records = []
        for arm in arms:
            every = [*self._searched[arm].values(), *self._trials[arm]]
            record = record_arm(arm, arms[0], every, finished[arm], self.design.split)
            more: dict[str, Any] = {"search": self._searches.get(arm), "devices": notes.get(arm.variant.name, [])}
            failed = len(self._trials[arm]) - len(finished[arm])
            records.append(replace(record, should_match=self.design.match, failed_seeds=failed, **more))
        return records
