"""What a run logs to metrics.csv and to wandb, and what a study logs to wandb."""

import csv
import io
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, WandbLogger
from PIL import Image

from triptych._support import atomic
from triptych.evaluation.scorer import Evaluation
from triptych.runs.wandb_connection import WandbConfig, finish_preempted, finish_run, is_disabled, staging_in, start_run
from triptych.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_WRITES = 30
_ROWS_KEPT = 100
_STEP = "trainer/global_step"


class MetricsCsv(Logger):
    """metrics.csv, with one row for each logged step, however often the run is resumed."""

    name = "metrics"
    version = None

    def __init__(self, folder: RunFolder, first_step: int, *, writes: bool) -> None:
        """Rows past `first_step` are dropped, since the run is about to take those steps again."""
        super().__init__()
        self.path, self.writes = folder.metrics, writes
        self._spare = folder.last_checkpoint.with_name(self.path.name)
        """Takes the rows while `path` cannot be replaced, as on Windows while a spreadsheet has it open."""
        self._is_locked = False
        path = self._spare if self._spare.is_file() else self.path
        self.rows: dict[int, dict[str, Any]] = {}
        self._written_at, self._has_news = time.monotonic(), False
        if writes and first_step and path.is_file():
            with path.open(newline="", encoding="utf-8") as file:
                for row in csv.DictReader(file):
                    if int(row["step"]) <= first_step:
                        self.rows[int(row["step"])] = {k: v for k, v in row.items() if v and not k.startswith("test/")}

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """config.yaml holds them."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.writes:
            self.rows.setdefault(step or 0, {"step": step or 0}).update(metrics)
            self._has_news = True
            if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
                self.save()

    def save(self) -> None:
        if not (self._has_news or self._is_locked):
            return
        self._written_at, self._has_news = time.monotonic(), False
        text = io.StringIO()
        writer = csv.DictWriter(
            text, list({name: None for row in self.rows.values() for name in row}), lineterminator="\n"
        )
        writer.writeheader()
        writer.writerows(self.rows[step] for step in sorted(self.rows))
        try:
            atomic.write_text(self.path, text.getvalue())
        except PermissionError:
            self._spare.parent.mkdir(exist_ok=True)
            atomic.write_text(self._spare, text.getvalue())
            if not self._is_locked:
                logger.warning(
                    f"{self.path} cannot be replaced: another program may have it open. Until it can, its rows go "
                    f"to {self._spare}."
                )
            self._is_locked = True
        else:
            self._is_locked = False
            with suppress(PermissionError):
                self._spare.unlink(missing_ok=True)

    def finalize(self, status: str) -> None:
        if status == "success":
            self.save()


class RunLogger(WandbLogger):
    """Lightning's logger, with a run's samples and pictures. A failure in wandb never ends training."""

    def __init__(self, run: Any, config: WandbConfig, folder: RunFolder) -> None:
        super().__init__(experiment=run, save_dir=folder.path)
        self.config, self.folder, self._failed = config, folder, set[str]()
        self.logged_step = run.summary.get(_STEP, 0) if run.resumed else 0
        """The server has the steps up to this one. A run that was killed resumes from an earlier one."""
        self._latest = deque[tuple[Mapping[str, Any], int]](maxlen=_ROWS_KEPT)

    def log_hyperparams(self, params: Any) -> None:
        """`open_wandb` has logged the whole config."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._latest.append((dict(metrics), step or 0))
        self._log("metrics", lambda: metrics, step)

    def log_evaluation(self, split: str, evaluation: Evaluation, step: int) -> None:
        import wandb

        def media() -> dict[str, Any]:
            found: dict[str, Any] = {}
            if self.config.samples and evaluation.samples:
                rows = [list(sample.values()) for sample in evaluation.samples]
                data = [[wandb.Image(cell) if isinstance(cell, Image.Image) else cell for cell in row] for row in rows]
                found[f"{split}/samples"] = wandb.Table(columns=list(evaluation.samples[0]), data=data)
            if (evaluation.confusion or evaluation.scatter) and split.startswith("test"):
                from triptych.views.reports import answers_png

                picture = Image.open(io.BytesIO(answers_png(evaluation.details(split), "Test split")))
                found[f"{split}/{'confusion_matrix' if evaluation.confusion else 'scatter'}"] = wandb.Image(picture)
            return found

        self._log("tables and pictures", media, step)

    def log_sample_picture(self, name: str, picture: Image.Image, step: int) -> None:
        """Logs a picture that shows the user's data."""
        import wandb

        if self.config.samples:
            self._log("tables and pictures", lambda: {name: wandb.Image(picture)}, step)

    def finish(self, exit_code: int, *, is_preempted: bool = False) -> None:
        """A run that `is_preempted` has saved, and can be resumed."""
        run = self.experiment
        if self.config.log_model and exit_code == 0:
            self._try("the model", lambda: run.log_artifact(self.folder.model, name=f"model-{run.id}", type="model"))
        try:
            if is_preempted:
                finish_preempted(run, exit_code, self.config, self.folder, self._catch_up)
            else:
                finish_run(run, exit_code)
        except Exception as error:
            if "metrics" not in self._failed:
                _warn_of_failure(error)

    def _catch_up(self, run: Any) -> None:
        """Sends the steps between the end of wandb's process and that of the run, which resuming will not repeat."""
        successor = RunLogger(run, self.config, self.folder)
        for metrics, step in self._latest:
            if step > successor.logged_step:
                successor.log_metrics(metrics, step)

    def _log(self, kind: str, make_row: Callable[[], Mapping[str, Any]], step: int | None) -> None:
        def log() -> None:
            if row := {name: value for name, value in make_row().items() if self._is_new(name, step)}:
                WandbLogger.log_metrics(self, row, step)

        self._try(kind, log)

    def _is_new(self, name: str, step: int | None) -> bool:
        """Sending a step again would make its curve double back. The last one may still lack its validation."""
        return step is None or name.startswith("test/") or step >= self.logged_step + name.startswith("train/")

    def _try(self, kind: str, action: Callable[[], object]) -> None:
        """A failure turns off its own kind of logging only, except that one of metrics turns off all."""
        if self._failed & {kind, "metrics"}:
            return
        try:
            with staging_in(self.folder):
                action()
        except Exception as error:
            self._failed.add(kind)
            if kind == "metrics":
                _warn_of_failure(error)
            else:
                logger.warning(f"wandb cannot log {kind} ({error}). It goes on logging metrics.")


def open_wandb(
    config: WandbConfig, folder: RunFolder, settings: dict[str, Any], first_step: int = 0
) -> RunLogger | None:
    """A run that starts from step 0 is a new one in wandb too, whatever its folder held, unless WANDB_RUN_ID is set."""
    if is_disabled(config):
        return None
    try:
        run = start_run(config, folder, continues=first_step > 0)
        run.config.update(settings, allow_val_change=True)
        run.define_metric("*", step_metric=_STEP)
        return RunLogger(run, config, folder)
    except Exception as error:
        _warn_of_failure(error)
        return None


def log_report(stem: Path, rows: list[dict[str, Any]], runs: Sequence[dict[str, Any]]) -> None:
    """Logs a study's rows as the table `stem.name`, in the project and group of its first tracked run.

    `stem` is the report's path without a suffix, and `runs` are the settings of the study's runs.
    """
    configs = (WandbConfig(**settings["wandb"]) for settings in runs if settings["trainer"]["logger"] is not False)
    if not (config := next((config for config in configs if not is_disabled(config)), None)):
        return
    folder, exit_code = RunFolder(stem.parent), 1
    try:
        config = replace(config, name=f"{folder.path.resolve().name} report", samples=False)
        run = start_run(config, folder, continues=True, job_type="report")
        import wandb

        try:
            # A column holds one type, which a dictionary with other keys in each row does not.
            data = [[str(cell) if isinstance(cell, dict) else cell for cell in row.values()] for row in rows]
            with staging_in(folder):
                run.log({stem.name: wandb.Table(columns=list(rows[0]), data=data)})
            exit_code = 0
        finally:
            finish_run(run, exit_code)
    except Exception as error:
        logger.warning(f"wandb cannot log the report ({error}). {stem.name}.csv has every value.")


def _warn_of_failure(error: Exception) -> None:
    logger.warning(f"wandb has failed ({error}). The run goes on without it, and metrics.csv has every value.")
