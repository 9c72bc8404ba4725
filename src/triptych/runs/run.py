"""One training run: from its config, through its folder and its training, to the content of results.json."""

import io
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import seed_everything
from PIL import Image

from triptych._support.ownership import write_own
from triptych._support.places import provenance
from triptych._support.plugins import Plugin
from triptych._support.private_api import number_logs_by_finished_steps, set_max_epochs
from triptych._support.seeds import LIGHTNING_SEED
from triptych._support.terminal import printable
from triptych.data.summary import log_short_summary
from triptych.errors import Interrupted, listing, require
from triptych.evaluation.scorer import LOSS, Evaluation, Metric, Sample
from triptych.models.loading import load_predictor
from triptych.models.predictor import Predictor
from triptych.registry import code_in
from triptych.runs import checks, leaks
from triptych.runs.callbacks import AttentionPanels, HeadScores, Progress
from triptych.runs.checkpoints import Checkpoints
from triptych.runs.config import Config
from triptych.runs.continuation import BUDGET, Start, begin_in
from triptych.runs.ending import CAP, PLATEAU, Ending
from triptych.runs.loggers import MetricsCsv, open_wandb
from triptych.runs.monitor import Monitor, measure_work
from triptych.runs.shared_start import shared_start
from triptych.runs.trainer import budget_seconds, build_trainer
from triptych.runs.unused import check_used
from triptych.storage.run_folder import RunFolder
from triptych.training.fitting import fit, suit_to_data
from triptych.training.ranks import StopRequest, handling_stop_signals, join_ranks, on_rank_zero

logger = logging.getLogger(__name__)

_EXAMPLES_KEPT = 4


class Run:
    """A run, on this process. Every rank makes the same calls."""

    def __init__(self, config: Config, run_dir: Path | None = None, name: str | None = None) -> None:
        """Without `run_dir`, the run gets a new folder that starts with `name`."""
        folder = RunFolder(run_dir) if run_dir else None
        self.config, self.run_dir, self.name = config.with_rules_of(folder), run_dir, name or config.spec.name
        self.data = self.config.build_data(folder)
        self.data.repeats_first_epoch = bool(config.trainer["overfit_batches"])
        # The user's code may leave weights out of a step, as a mixture of experts does.
        is_sparse = not config.spec.module_type.trains_every_weight_each_step or config.has_code
        is_sparse |= config.flat.get("model.teacher_target") == "layers"
        self.trainer = build_trainer(config.trainer, has_unused_weights=is_sparse)
        self.folder: RunFolder | None = None
        self.test: Evaluation | None = None
        self.examples: dict[str, tuple[Path, list[Sample]]] = {}
        """By task, where a few test inputs are kept for trying `predict` on, and their samples."""
        self._stop, self._held = StopRequest(), ExitStack()

    def check(self) -> None:
        """Prepares the data and finds whatever is wrong with the settings. It makes no run folder, and no weights."""
        self.data.prepare_data()
        if self.trainer.max_epochs is None and self.trainer.max_steps == -1:
            # It goes into the settings too, so that the run keeps this length whatever a later version would choose.
            self.config = self.config.with_trainer(max_epochs=self.config.default_epochs(self.data))
            set_max_epochs(self.trainer, self.config.trainer["max_epochs"])
        suit_to_data(self.trainer, self.data)
        with torch.device("meta"):
            self.module = self.config.build_module(self.data)
        checks.check_plugins(self.module)
        if self.module.teacher:
            self.module.teacher.check(self.module, self.data)
        checks.check_trainer(self.trainer, self.module, self.data)
        self.monitored = self._monitored_metric()
        require(
            not self.config.checkpoint.plateau_steps or any(own.name == LOSS.name for own in self.module.metrics),
            "checkpoint.plateau_steps follows validation/loss, which this task lacks: use checkpoint.patience.",
        )
        if self.config.panels.head_scores:
            own = getattr(self.config.spec.predictor_type, "repeated_tokens", None)
            require(own not in (None, Predictor.repeated_tokens), "panels.head_scores is for language models.")
            require(
                self.trainer.limit_val_batches, "panels.head_scores logs at each validation, and this run has none."
            )

    def announce(self) -> None:
        """Tells of the data, and of settings that have no effect."""
        # The command that started a run must go on resuming it.
        check_used(self.config, self.data, may_refuse=not (self.run_dir and RunFolder(self.run_dir).config.is_file()))
        if self.run_dir and "trainer.default_root_dir" in self.config.flagged:
            logger.warning(f"trainer.default_root_dir does not place the run, which goes into {self.run_dir}.")
        checks.warn_of_blind_class_token(self.module)
        log_short_summary(self.data.summary)

    def execute(self, *, advises: bool = True) -> dict[str, Any]:
        """After `check`: trains or resumes, tests the best model, and returns the content of results.json.

        If it has finished already, it `advises` on how to go on.
        """
        with _seeded(self.config.seed_everything), handling_stop_signals(self._stop), self._held:
            self.module = self.config.build_module(self.data)
            self._code = {key: _code_record(own) for key, own in code_in(self.config.settings).items()}
            join_ranks(self.trainer, self.module)
            start = on_rank_zero(self.trainer, self._claim_folder)
            self.folder = start.folder
            if not start.is_finished:
                self._train_and_test(start)
            elif self.trainer.is_global_zero:
                logger.info(f"{start.folder.path} has already finished." + f" {start.advice}" * advises)
            return on_rank_zero(self.trainer, start.folder.read_results)

    def _monitored_metric(self) -> Metric:
        metrics = {metric.name: metric for metric in self.module.metrics if not metric.test_only}
        name = (self.config.checkpoint.monitor or next(iter(metrics))).removeprefix("validation/")
        if name not in metrics and name in self.module.constant_metrics:
            logger.warning(f"checkpoint.monitor: {name} cannot vary on this data, so the loss picks the best weights.")
            name = LOSS.name
        require(name in metrics, f"checkpoint.monitor must be one of {listing(metrics, 20)}, not {name!r}.")
        metrics[name].require_direction()
        return metrics[name]

    def _claim_folder(self) -> Start:
        root = Path(self.config.trainer["default_root_dir"] or "runs")
        folder = RunFolder(self.run_dir) if self.run_dir else RunFolder.create_under(root, self.name)
        require(not folder.path.is_file(), f"{folder.path} is a file: --run_dir takes a folder.")
        self._held.enter_context(folder.lock())
        return begin_in(folder, self.config, self.data, self.trainer)

    def _train_and_test(self, start: Start) -> None:
        trainer, module, folder, settings = self.trainer, self.module, start.folder, self.config.trainer
        device = trainer.strategy.root_device
        checkpoints = Checkpoints(
            folder,
            self.config.checkpoint,
            self.monitored,
            self._stop,
            self.data.summary["fingerprint"],
            budget=budget_seconds(settings["max_time"]),
            enabled=settings["enable_checkpointing"] is not False,
        )
        ending = Ending(self.config.checkpoint, self.monitored)
        work = measure_work(trainer, module, self.data)
        monitor = Monitor(settings["log_every_n_steps"] or 1, self.data.unit, work)
        shows = trainer.is_global_zero and settings["enable_progress_bar"] is not False
        progress = [Progress(monitor, checkpoints)] if shows else []
        panels = AttentionPanels(self.config.panels, folder)
        heads = [HeadScores()] if self.config.panels.head_scores else []
        has_code = self.config.has_code
        module.step_log.reaches_loggers, module.step_log.has_listeners = False, has_code or bool(settings["callbacks"])
        if not start.step:
            module.network.load_state_dict(shared_start(self.config, module), strict=False)
        findings = on_rank_zero(trainer, lambda: leaks.check_before_training(trainer, module, self.data, folder))
        parameters = sum(weight.numel() for weight in module.parameters())
        trained = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
        if module.start.summary and not start.step:
            logger.info(module.start.summary)
        logger.info(
            f"Training {f'{trained:,} of ' * (trained < parameters)}{parameters:,} parameters on "
            f"{trainer.world_size} × {device.type} in {trainer.precision}, into {folder.path}"
        )
        tracks = trainer.is_global_zero and settings["logger"] is not False
        wandb = open_wandb(self.config.wandb, folder, self.config.settings, start.step) if tracks else None
        table = MetricsCsv(folder, start.step, writes=trainer.is_global_zero)
        trainer.loggers = [table, *([wandb] if wandb else []), *trainer.loggers]
        number_logs_by_finished_steps(trainer)
        exit_code, is_preempted = 1, False
        try:
            resumed = folder.last_checkpoint if start.step else None
            fit(module, self.data, trainer, [panels, *heads, monitor, *progress, ending, checkpoints], resumed)
            training = self._training_facts(monitor, checkpoints, ending) | {"panel_seconds": round(panels.seconds, 2)}
            trainer.strategy.barrier()
            # The saved model is what is tested: the best checkpoint's weights, as a user will load them.
            last = module.evaluated_network() if has_code else None
            for part in module.parts:
                part.scoring.saved = load_predictor(folder.model / part.part_name, device, trust_code=has_code)
            check = partial(leaks.check_after_training, trainer, module, self.data, folder, findings, last)
            findings = on_rank_zero(trainer, check)
            trainer.test(module, datamodule=self.data, verbose=False)
            self.test = module.scoring.evaluation if trainer.limit_test_batches else None
            if trainer.is_global_zero:
                self._write_samples(folder)
                folder.write_results(self._results(checkpoints, {"parameters": parameters} | training, findings))
            exit_code = 0
        except Interrupted as stop:
            exit_code, is_preempted = 128 + stop.signal_number, True
            raise
        finally:
            if wandb:
                wandb.finish(exit_code, is_preempted=is_preempted)

    def _training_facts(self, monitor: Monitor, checkpoints: Checkpoints, ending: Ending) -> dict[str, Any]:
        assert checkpoints.best is not None
        stop = ending.reached or (PLATEAU if checkpoints.has_stopped_early else None)
        has_ending = self.config.checkpoint.trains_until_done and checkpoints.best["metrics"]
        return {
            "steps": self.trainer.global_step,
            "epochs": round(checkpoints.epochs, 3),
            "best_step": checkpoints.best["step"],
            "stopped_early": bool(stop),
            **({"ending": stop or CAP} if has_ending else {}),
            "ran_out_of_time": checkpoints.is_out_of_time,
            "seconds": round(checkpoints.seconds, 1),
            **{name: round(value, 4) for name, value in monitor.throughput(self.module).items()},
            **({"matrix_rate": round(monitor.work.matrix_rate)} if monitor.work else {}),
            "devices": self.trainer.world_size,
            "accelerator": self.trainer.strategy.root_device.type,
            "precision": self.trainer.precision,
            "budget": {name: self.config.trainer_settings[name] for name in BUDGET},
        }

    def _results(self, checkpoints: Checkpoints, training: dict[str, Any], findings: leaks.Findings) -> dict[str, Any]:
        assert checkpoints.best is not None
        config, best = self.config, checkpoints.best["metrics"]
        known = {metric.name for metric in self.module.metrics}
        validation = {f"validation/{name}": value for name, value in best.items() if name in known}
        attention = config.core.attention
        return {
            "task": self.config.spec.name,
            "metrics": (self.test.named("test") if self.test else {}) | validation,
            **(self.test.details("test") if self.test else {}),
            "seed": config.seed_everything,
            **({"pretrained": config.pretrained} if config.pretrained else {}),
            **({"revisions": self.module.start.revisions} if self.module.start.revisions else {}),
            **self.module.start.facts,
            "training": training,
            "data": self.data.record,
            "attention": {"source": attention.source, "sha256": attention.sha256} | findings,
            "code": self._code,
            **provenance(),
        }

    def _write_samples(self, folder: RunFolder) -> None:
        tested = {part.part_name: part.scoring.evaluation for part in self.module.parts} if self.test else {}
        for task, part in tested.items():
            if not part.metrics:  # A limit on test batches has left it out.
                continue
            suffix = task and f"-{task}"
            if part.confusion or part.scatter:
                from triptych.views.reports import answers_png

                name = f"{'confusion' if part.confusion else 'scatter'}{suffix}.png"
                write_own(folder.path, name, answers_png(part.details("test"), "Test split"))
            kept = part.samples[:: max(1, len(part.samples) // _EXAMPLES_KEPT)][:_EXAMPLES_KEPT]
            inputs = [sample["input"] for sample in kept]
            if all(isinstance(item, Image.Image) for item in inputs):
                files = {f"{number}.png": _png(image) for number, image in enumerate(inputs, 1)}
                self.examples[task] = write_own(folder.path, f"examples{suffix}", files), kept
            else:
                lines = "".join("\t".join(map(printable, str(text).split("\t"))) + "\n" for text in inputs).encode()
                self.examples[task] = write_own(folder.path, f"examples{suffix}.txt", lines), kept


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Lightning keeps the seed in the environment, where a later `triptych.build` would take it for the user's."""
    before = os.environ.get(LIGHTNING_SEED)
    seed_everything(seed, verbose=False)
    try:
        yield
    finally:
        os.environ.pop(LIGHTNING_SEED, None)
        os.environ.update({LIGHTNING_SEED: before} if before else {})


def _code_record(plugin: Plugin) -> dict[str, str | None]:
    imports = plugin.imports_sha256()
    return {"source": plugin.source, "sha256": plugin.sha256} | ({"imports_sha256": imports} if imports else {})


def _png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()
