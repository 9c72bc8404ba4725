"""`triptych train` executes a run, and prints its summary or why it has failed."""

import json
import logging
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from triptych._support.ownership import is_own
from triptych._support.terminal import output, print_table, printable
from triptych.api.training import prepare_run
from triptych.cli.configs import config_parser, load_config, read_layers
from triptych.cli.messages import command_line, describe
from triptych.errors import InputError, Interrupted, require
from triptych.storage.config_files import foreign_code
from triptych.storage.run_folder import RunFolder
from triptych.studies.process import is_planned, record_cpu_fallback, record_divergence, watch_for_stop

if TYPE_CHECKING:
    from triptych.runs.run import Run


logger = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    watch_for_stop()
    parser = config_parser("train", "Trains a model, tests its best checkpoint and leaves a run folder.")
    parser.add_argument("--run_dir", type=Path, help="the run's folder; a run that is already there is continued")
    parser.add_argument("--resume", type=Path, metavar="RUN", help="continue this run, with its own config")
    options, overrides = parser.parse_known_args(arguments)
    stored = None
    if options.resume:
        stored = RunFolder(options.resume).config
        require(stored.is_file(), f"{options.resume} is not a run folder: it has no {stored.name}.")
        if options.run_dir not in (None, options.resume):
            raise InputError("--resume continues a run in its own folder: drop --run_dir.")
    config = load_config(parser, options, overrides, read_layers(options, stored))
    require(not options.resume or config.size == 1, "A stored run has its size already: drop --size to resume it.")
    name = Path(options.config[0]).stem if options.config else None
    run = prepare_run(config, options.resume or options.run_dir, name)
    _tell_study_of_fallback(run)
    try:
        results = run.execute()
    except BaseException as error:
        _fail(run, error)
    if run.trainer.is_global_zero:
        _print_summary(run, results)


def _study_folder(run: "Run") -> Path | None:
    """Returns the run's folder if a study planned the run, and only on the rank that reports to it."""
    return run.run_dir if run.run_dir and run.trainer.is_global_zero and is_planned(run.run_dir) else None


def _tell_study_of_fallback(run: "Run") -> None:
    from triptych._support.hardware import why_gpu_is_unusable

    folder = _study_folder(run)
    if folder and run.config.trainer["accelerator"] == "auto" and (cause := why_gpu_is_unusable()):
        record_cpu_fallback(folder, cause)


def _fail(run: "Run", error: BaseException) -> NoReturn:
    """Says once why the run has ended, and ends every rank."""
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from triptych.training.divergence import DivergedError
    from triptych.training.ranks import AgreedError, announce_failure

    if isinstance(error, DivergedError) and (folder := _study_folder(run)):
        record_divergence(folder)
    trainer: Any = run.trainer
    code, message = _explain(run, error)
    is_agreed = isinstance(error, Interrupted | AgreedError)
    if message is None:
        traceback.print_exception(error)
    if trainer.is_global_zero or not is_agreed:
        rank = f"rank {trainer.global_rank}: " if trainer.world_size > 1 and not is_agreed else ""
        (logger.info if isinstance(error, Interrupted) else logger.error)(rank + (message or repr(error)))
    if trainer.world_size == 1:
        sys.exit(code)
    announce_failure()
    # A launcher kills its ranks once one has failed, and rank 0 has yet to report and to close wandb. So only one
    # rank gives each launcher the code. torchrun is a launcher for each node.
    is_by_node = isinstance(trainer.strategy.cluster_environment, TorchElasticEnvironment)
    if is_agreed and (trainer.local_rank if is_by_node else trainer.global_rank) != 0:
        code = 0
    if trainer.strategy.launcher:
        trainer.strategy.launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
    sys.stdout.flush()
    os._exit(code)  # An orderly exit would wait for ranks that are gone.


def _explain(run: "Run", error: BaseException) -> tuple[int, str | None]:
    """Returns the exit code and the error's cause in one line. A fault in the program gets None for a cause."""
    from lightning.pytorch.utilities.exceptions import MisconfigurationException

    from triptych._support.private_api import is_out_of_memory
    from triptych.training.ranks import has_lost_a_rank

    resume = ""
    if run.folder and run.folder.last_checkpoint.is_file():
        trust = ["--trust_code"] if foreign_code(run.config.settings) else []
        resume = f" Continue with: {command_line('train', '--resume', run.folder.path, *trust)}"
    if isinstance(error, Interrupted):
        return 128 + error.signal_number, f"Stopped after step {error.step}.{resume}"
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return 130, f"Stopped at once.{resume}"
    if isinstance(error, InputError | MisconfigurationException):
        return 2, str(error)
    if is_out_of_memory(error):
        data = [f"--{key}" for key in run.config.flat if key.startswith("data.")]
        batches = " or ".join(key for key in data if key.endswith(("batch_tokens", "batch_size")))
        sizes = ", ".join(key for key in data if key.endswith(("max_length", "image_size")))
        return 1, (
            f"Out of memory. Lower {batches} (and raise --trainer.accumulate_grad_batches to match), {sizes} or "
            "--model.core.width, or set --model.activation_checkpointing true."
        )
    if isinstance(error, OSError):
        return 1, describe(error) + (f" The last checkpoint is whole.{resume}" if resume else "")
    if has_lost_a_rank(run.trainer):
        return 1, f"Another rank has ended. If it printed no error, it was killed, perhaps for memory.{resume}"
    return 1, None


def _print_summary(run: "Run", results: dict[str, Any]) -> None:
    """Prints the scores, a few predictions, and what to type next."""
    from triptych.evaluation.scorer import format_score
    from triptych.runs.leaks import describe_leaks

    assert run.folder is not None
    folder, metrics = run.folder, run.module.metrics
    tested = {name: value for name, value in results["metrics"].items() if name.startswith("test/")}
    scores = [(name, format_score(metrics, name, value)) for name, value in tested.items()]
    title = f"The best checkpoint (step {results['training']['best_step']}) on the test split"
    if labeller := results["data"].get("labelled_by"):
        title += f", against the answers of {labeller}"
    if scores:
        print_table(["metric", "value"], scores, title)
    if leaks := results["attention"].get("leaks"):
        output.print(printable(describe_leaks(leaks)))
    for failure in results["attention"].get("broken_invariants", []):
        output.print(f"{printable(failure)}.")
    for name, signature in results.get("signatures", {}).items():
        output.print(f"{name}: {signature}")
    for task, (path, samples) in run.examples.items():
        rows = []
        for number, sample in enumerate(samples, 1):
            given = f"{path.name}/{number}.png" if path.is_dir() else printable(sample["input"], 90)
            rows.append((given, sample["expected"], sample["predicted"]))
        print_table(["input", "expected", "predicted"], rows, f"Examples of {task}" if task else "Examples")
    task = run.module.parts[0].part_name
    flags = [*(["--task", task] if task else []), *(["--trust_code"] if run.config.has_code else [])]
    found = sorted(folder.path.glob(f"examples{task and f'-{task}'}*"))
    examples = next(filter(is_own, found), None)
    following = ["predict", folder.path, examples] if examples else ["evaluate", folder.path]
    if preset := run.module.start.better_preset():
        command = command_line("train", "--config", preset, *_reading_flags(run))
        output.print(f"\nWith so few examples, a pretrained model would likely do better: {printable(command)}")
    output.print(f"\nRun folder: {printable(folder.path)}\nNext: {command_line(*following, *flags)}")


def _reading_flags(run: "Run") -> list[str]:
    """Returns the --data flags that make another config read the same examples as this run."""
    from triptych.data.options import having_role

    own, usual = run.config.settings["data"], run.config.defaults
    names = having_role(run.config.data, "source", "table", "column", "kept", "draw")
    names |= {"test_fraction", "regression"}
    chosen = {name: value for name, value in own.items() if name in names and value != usual.get(f"data.{name}")}
    return [f"--data.{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in chosen.items()]
