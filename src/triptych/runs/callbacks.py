"""Following a run: its progress, and pictures of its attention."""

import io
import logging
import math
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
from lightning import Callback, Trainer
from PIL import Image
from rich import progress

from triptych._support.ownership import write_own
from triptych._support.terminal import errors as console
from triptych.errors import InputError, require_range
from triptych.inspection.attention import Attention, inspect_attention
from triptych.inspection.heads import pattern_scores
from triptych.inspection.layer_tables import cells
from triptych.runs.checkpoints import Checkpoints
from triptych.runs.loggers import RunLogger
from triptych.runs.monitor import Monitor, log_values
from triptych.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30

_DPI, _MOST_WORDS = 100, 50


class Progress(Callback):
    """On standard error: a line for each validation, and between them a bar or, in a log file, a line now and then."""

    def __init__(self, monitor: Monitor, checkpoints: Checkpoints) -> None:
        self.monitor, self.checkpoints = monitor, checkpoints
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._printed_at = time.monotonic()
        total = module.total_steps if math.isfinite(module.total_steps) else None
        self._task = self._bar.add_task("Training", total=total, completed=trainer.global_step)
        self._bar.start()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._bar.update(self._task, completed=trainer.global_step, description=self._status(trainer, module))
        if not console.is_terminal and time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES:
            self._print(self._status(trainer, module))

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            metrics = module.scoring.evaluation.metrics
            if module.main_metrics:  # No more would fit on a line.
                metrics = {
                    name: metrics[name] for name in metrics if name in (module.metrics[0].name, *module.main_metrics)
                }
            scores = "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
            self._print(f"{self._status(trainer, module)}  |  validation {scores}")

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._bar.live.stop()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self._bar.live.stop()

    def _status(self, trainer: Trainer, module: Any) -> str:
        epochs = f"/{trainer.max_epochs}" if (trainer.max_epochs or -1) > 0 else ""
        loss = "" if self.monitor.latest_loss is None else f"  loss {self.monitor.latest_loss:.3f}"
        return f"epoch {trainer.current_epoch + 1}{epochs}  step {trainer.global_step}{loss}"

    def _print(self, line: str) -> None:
        self._printed_at = time.monotonic()
        console.print(f"{timedelta(seconds=round(self.checkpoints.seconds))}  {line}")


@dataclass(frozen=True, kw_only=True)
class PanelConfig:
    """Pictures of attention during training."""

    examples: int = 2
    """Validation examples that are drawn at each validation, and whose entropy is logged. 0 turns both off."""
    head_scores: bool = False
    """Log a language model's previous-token, duplicate-token and induction scores at each validation."""

    def __post_init__(self) -> None:
        require_range(self, "panels.", "examples", low=0, high=8)


class AttentionPanels(Callback):
    """Draws the same few validation examples each time, and logs each layer's mean entropy on them."""

    def __init__(self, config: PanelConfig, folder: RunFolder) -> None:
        self.count, self.folder = config.examples, folder
        self.seconds = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seconds = state["seconds"]

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not self.count or trainer.sanity_checking or not trainer.is_global_zero:
            return
        started = time.perf_counter()
        try:
            for part in module.parts:
                scorer, samples = part.scoring.scorer, part.scoring.evaluation.samples
                if not samples:  # A validation that met a NaN has none.
                    continue
                samples = samples[:: max(1, len(samples) // self.count)][: self.count]
                subjects, titles = zip(*map(scorer.panel, samples), strict=True)
                found = [inspect_attention(scorer.predictor, subject, with_relevance=False) for subject in subjects]
                self._report(trainer, part.part_name, list(titles), found)
        except InputError as error:
            self.count = 0
            logger.warning(f"Attention is not drawn in this run. {error}")
        self.seconds += time.perf_counter() - started

    def _report(self, trainer: Trainer, task: str, titles: list[str], found: list[Attention]) -> None:
        from triptych.views.canvas import as_bytes
        from triptych.views.figures import side_by_side

        step, section = trainer.global_step, f"attention/{task}".rstrip("/")
        caption = f"Step {step}: {'rollout' if found[0].attributions else 'mean attention'}"
        png = as_bytes(side_by_side(found, titles, caption, _MOST_WORDS), dpi=_DPI, trim=False)
        write_own(self.folder.path, f"{self.folder.attention.name}/{task or 'step'}-{step:07}.png", png)
        entropies = {
            f"{section}/entropy/{name}": float(np.mean([a.entropies[name] for a in found]))
            for name in found[0].entropies
        }
        log_values(trainer, entropies)
        for run_logger in trainer.loggers:
            if isinstance(run_logger, RunLogger):
                run_logger.log_sample_picture(f"{section}/examples", Image.open(io.BytesIO(png)), step)


class HeadScores(Callback):
    """Logs each head's pattern scores, and the highest of each pattern, in which one sees induction heads form."""

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking or not trainer.is_global_zero:
            return
        values: dict[str, float] = {}
        for name, scores in pattern_scores(module.scoring.scorer.predictor).items():
            heads = {f"{layer}.{head}": score for layer, head, score in cells(scores)}
            values |= {f"heads/{name}/{head}": score for head, score in heads.items()}
            values[f"heads/{name}/max"] = max(heads.values(), default=math.nan)
        log_values(trainer, values)
