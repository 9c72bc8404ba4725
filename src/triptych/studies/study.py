"""Takes a study from its plan to its report."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from triptych.errors import InputError
from triptych.runs.loggers import log_report
from triptych.storage.run_folder import RunFolder
from triptych.studies.arms import Arm, Trial
from triptych.studies.audit import departures, device_notes
from triptych.studies.comparisons import compare
from triptych.studies.design import Design
from triptych.studies.executors import Executor
from triptych.studies.origin import Command, Origin, find_origin, without_folders
from triptych.studies.plan import plan_study
from triptych.studies.process import has_diverged
from triptych.studies.records import Record, read_endings, read_scores, record_arm
from triptych.studies.report import Report, write_report
from triptych.studies.tuning import MOST_EXTENSIONS, SEARCH_SEEDS, Search, choose_rate, first_rates
from triptych.studies.variants import Variant

logger = logging.getLogger(__name__)

_SEEDS_TO_SHOW = 3
"""An arm that gets no verdict runs at most this many."""


def run_ablation(
    configs: dict[str, dict[str, Any]],
    variants: Sequence[Variant],
    overrides: Sequence[str],
    executor: Executor,
    design: Design,
    *,
    command: Command,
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
        notes = [without_folders(f"Every run has {' '.join(overrides)}.")] * bool(overrides)
        records = _with_short_labels(study.run())
        report = Report("Ablation", records, study.failures, notes=notes, origin=study.origin(command))
        study.publish(report, stem := folder / ("report" if design.split == "validation" else "test-report"))
    return report, stem


def _with_short_labels(records: list[Record]) -> list[Record]:
    """Takes the folders out of the labels that name a class, unless only those tell two variants apart."""
    labels = {record.label: without_folders(record.label) for record in records}
    is_clear = len(set(labels.values())) == len(labels)
    return [replace(record, label=labels[record.label]) for record in records] if is_clear else records


def study_folder(folder: Path) -> Path:
    if RunFolder(folder).config.exists():
        raise InputError(f"{folder} holds a single run: choose another --run_dir for a study.")
    return folder


class Study:
    """Trains a study's arms, after checking the runs that its folder already holds. A signal raises `Interrupted`.

    Each config's first arm is its baseline. What trains next depends only on finished runs, so repeating the command
    takes the same path.
    """

    def __init__(self, arms: Sequence[Arm], design: Design, executor: Executor, folder: Path) -> None:
        self.arms, self.design, self.executor, self.folder = arms, design, executor, folder
        self.failures: dict[str, str] = {}
        """Maps each failed run to the cause and the path of its log."""
        self._tried: dict[str, bool] = {}
        """Maps each run that has been handed to the executor to whether it finished."""
        self._searched = {arm: dict[float, list[Trial]]() for arm in arms}
        self._searches: dict[Arm, Search] = {}
        self._trials = {arm: list[Trial]() for arm in arms}
        self._rematches = {arm: dict[float, list[Trial]]() for arm in arms}
        for arm in arms:
            for rate in first_rates(arm.config.model.optimizer.lr, design.tune):
                self._add_rate(arm, rate)
            if not design.tune:
                self._add_seeds(arm, self._first_round(arm))

    def run(self) -> list[Record]:
        """Trains every run, and returns a record for each arm. The caller must hold the folder's lock."""
        if self.design.tune:
            self._search()
        arms = {(arm.config_name, arm.variant.name): arm for arm in self.arms}
        while True:
            # Seeds vary slowest, so that a study which is cut short has a little of everything.
            self._train(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*self._trials.values()))))
            rows = compare(self._records())
            for side, rate, seeds in (own for row in rows for own in row.rematches_due):
                arm = arms[side.config, side.variant]
                trials = self._rematches[arm].setdefault(rate, [])
                trials += self._seeds(arm, rate, len(trials), seeds)
            rematches = [trial for own in self._rematches.values() for trials in own.values() for trial in trials]
            self._train(rematches, "Checking that the verdicts hold at the other side's rate", may_diverge=True)
            records = self._records()
            open_rows = [row for row in compare(records) if row.wants_seeds and row.baseline]
            pairs = {
                tuple(arms[own.config, own.variant] for own in (row.record, row.baseline) if own) for row in open_rows
            }
            if not self._add_round(pairs):
                return records
            logger.info(f"Adding seeds for the comparisons that are still open: {len(open_rows)}")

    def origin(self, command: Command) -> Origin:
        runs = (trial.folder.read_results() for trials in self._trials.values() for trial in self._finished(trials))
        return find_origin(
            replace(command, tune=self.design.tune).placed_in(self.folder),
            [arm.config.settings for arm in self.arms],
            used_gpu=any(run["training"].get("accelerator") == "cuda" for run in runs),
        )

    def publish(self, report: Report, stem: Path) -> None:
        for warning in [*report.warnings, *report.cost_notes]:
            logger.warning(warning)
        write_report(report, stem)
        log_report(stem, report.rows, [trial.settings for trials in self._trials.values() for trial in trials])

    def _train(self, trials: Iterable[Trial], news: str = "", *, may_diverge: bool = False) -> None:
        """Trains the runs that are new. Where diverging at a rate is a result, it does not count against the study."""
        if not (new := [trial for trial in trials if trial.name not in self._tried]):
            return
        if news:
            logger.info(news)
        failures = self.executor.run(new, self.folder)
        failures |= departures([trial for trial in new if trial.name not in failures])
        for trial in new:
            self._tried[trial.name] = trial.name not in failures
            if trial.name in failures and not (may_diverge and has_diverged(trial.folder.path)):
                self.failures[trial.name] = failures[trial.name]

    def _search(self) -> None:
        searching, news = list(self.arms), "Searching for each variant's learning rate"
        for extensions in range(MOST_EXTENSIONS + 1):
            self._train((trial for arm in searching for trial in self._search_trials(arm)), news, may_diverge=True)
            searching = [arm for arm in searching if self._choose_rate(arm)]
            for arm in searching if extensions < MOST_EXTENSIONS else []:
                self._add_rate(arm, self._searches[arm].next_rate or 0)
            news = "Trying one more rate where the best is at the edge of the grid"
        for arm, search in self._searches.items():
            if search.best is None:
                self.failures[arm.name] = f"It diverged at every learning rate: lower --tune. See {arm.folder}."
            else:
                self._add_seeds(arm, self._first_round(arm))
        logger.info("Training each variant at its best rate, with new seeds")

    def _choose_rate(self, arm: Arm) -> bool:
        """Tells whether the grid should grow. An arm of which a run has failed gets no rate."""
        if any(trial.name in self.failures for trial in self._search_trials(arm)):
            self._searches.pop(arm, None)
            return False
        results = {rate: [trial.folder.read_results() for trial in own] for rate, own in self._searched[arm].items()}
        self._searches[arm] = choose_rate(arm.tuned_by, results)
        return self._searches[arm].next_rate is not None

    def _add_rate(self, arm: Arm, rate: float) -> None:
        self._searched[arm][rate] = [arm.trial(number, rate, is_tested=False) for number in SEARCH_SEEDS]

    def _search_trials(self, arm: Arm) -> list[Trial]:
        return [trial for trials in self._searched[arm].values() for trial in trials]

    def _first_round(self, arm: Arm) -> int:
        return self.design.seeds if arm.is_judged else min(self.design.seeds, _SEEDS_TO_SHOW)

    def _add_round(self, pairs: Iterable[tuple[Arm, ...]]) -> bool:
        """Takes each variant to its next round, and its baseline at least as far. Tells whether there was one."""
        later = {pair: [count for count in self.design.rounds if count > len(self._trials[pair[0]])] for pair in pairs}
        for pair, counts in later.items():
            for arm in pair if counts else ():
                self._add_seeds(arm, counts[0])
        return any(later.values())

    def _add_seeds(self, arm: Arm, count: int) -> None:
        rate = self._searches[arm].best if self.design.tune else None
        self._trials[arm] += self._seeds(arm, rate, len(self._trials[arm]), count)

    def _seeds(self, arm: Arm, rate: float | None, start: int, stop: int) -> list[Trial]:
        """Plans these of an arm's seeds. After a search they start past the config's own, which that has used."""
        return [arm.trial(number + (rate is not None), rate) for number in range(start, stop)]

    def _finished(self, trials: Sequence[Trial]) -> list[Trial]:
        return [trial for trial in trials if self._tried.get(trial.name)]

    def _records(self) -> list[Record]:
        groups = itertools.groupby(self.arms, lambda arm: arm.config_name)
        return [record for _, arms in groups for record in self._records_of(list(arms))]

    def _records_of(self, arms: list[Arm]) -> Iterator[Record]:
        finished, split = {arm: self._finished(self._trials[arm]) for arm in arms}, self.design.split
        notes = device_notes({arm.variant.name: trials for arm, trials in finished.items()})
        for arm in arms:
            again = {rate: self._finished(trials) for rate, trials in self._rematches[arm].items()}
            yield replace(
                record_arm(arm, arms[0], [*self._search_trials(arm), *self._trials[arm]], finished[arm], split),
                rounds=self.design.rounds,
                search=self._searches.get(arm),
                rematches={rate: read_scores(arm, trials, split) for rate, trials in again.items()},
                rematch_endings={rate: found for rate, trials in again.items() if (found := read_endings(trials))},
                devices=notes.get(arm.variant.name, []),
                should_match=self.design.match,
                failed_seeds=len(self._trials[arm]) - len(finished[arm]),
            )
