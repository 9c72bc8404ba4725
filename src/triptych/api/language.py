"""The tests that only a language model takes: the passkey, and those of lm-evaluation-harness."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from triptych.api.common import Place, as_a_command
from triptych.api.models import load
from triptych.errors import require

_MOST_SAMPLES = 10_000


def passkey(
    run: Place,
    *,
    lengths: Sequence[int] | None = None,
    depths: Sequence[float] | None = None,
    samples: int = 10,
    seed: int = 0,
    device: str = "auto",
    batch_size: int | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Asks a language model for a number that is hidden in a long text, and returns what `passkey --json` prints."""
    from triptych.evaluation.passkey import DEPTHS, Haystacks, default_lengths, passkey_test

    depths = sorted(set(depths or DEPTHS))
    require(all(0 <= depth <= 1 for depth in depths), "--depths takes shares from 0, the text's start, to 1, its end.")
    require(1 <= samples <= _MOST_SAMPLES, f"--samples must be from 1 to {_MOST_SAMPLES:,}.")
    require(seed >= 0, "--seed must be at least 0.")
    with as_a_command():
        predictor = _language_model(run, "The passkey test", device, batch_size, trust_code)
        haystacks, trained = Haystacks(predictor, samples, seed), predictor.description.max_length
        lengths = sorted(set(lengths or default_lengths(predictor, haystacks.shortest)))
        predictor = _at_length(predictor, max(trained, *lengths), "--lengths")
        found = passkey_test(predictor, haystacks, lengths, depths, batch_size)
    return {"lengths": lengths, "depths": depths, **found, "samples": samples, "seed": seed, "trained_length": trained}


def harness(
    run: Place,
    tasks: str | Sequence[str],
    *,
    include_path: Place | None = None,
    limit: float | None = None,
    num_fewshot: int | None = None,
    max_length: int | None = None,
    device: str = "auto",
    batch_size: int | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Runs these tasks of lm-evaluation-harness, and returns what `evaluate --harness TASKS --json` prints."""
    names = [name.strip() for name in (tasks.split(",") if isinstance(tasks, str) else tasks) if name.strip()]
    folder = None if include_path is None else Path(include_path).expanduser()
    require(names, "--harness takes the names of tasks, as in lambada_openai,piqa.")
    require(folder is None or folder.is_dir(), f"--include_path takes a folder of tasks, and {folder} is none.")
    require(limit is None or 0 < limit < 2**53, "--limit takes a number of examples, or a share between 0 and 1.")
    require(num_fewshot is None or num_fewshot >= 0, "--num_fewshot must be at least 0.")
    require(
        importlib.util.find_spec("lm_eval"),
        "--harness needs the harness extra: in Triptych's folder, run pip install -e '.[harness]'.",
    )
    from triptych.evaluation.harness import HarnessModel, run_harness

    with as_a_command():
        predictor = _language_model(run, "The harness", device, batch_size, trust_code)
        predictor = predictor if max_length is None else _at_length(predictor, max_length, "--data.max_length")
        return run_harness(HarnessModel(predictor, batch_size), names, folder, limit, num_fewshot)


def _language_model(run: Place, test: str, device: str, batch_size: int | None, trust_code: bool) -> Any:
    require(batch_size is None or batch_size >= 1, f"batch_size must be at least 1, not {batch_size}.")
    predictor = load(run, device, trust_code=trust_code)
    is_language_model = hasattr(predictor, "score_continuations")
    require(is_language_model, f"{test} is for a language model, and {run} is a model of the {predictor.task} task.")
    _ = predictor.network  # An export for another engine has none, and says so.
    return predictor


def _at_length(predictor: Any, length: int, option: str) -> Any:
    from triptych.data.options import MAX_LENGTH
    from triptych.runs.evaluation_data import with_description

    require(2 <= length <= MAX_LENGTH, f"{option} must be from 2 to {MAX_LENGTH:,} tokens.")
    return with_description(predictor, {"max_length": length}, option)
