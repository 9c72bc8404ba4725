"""Scoring from Python. The command line calls `prepare_evaluation` too."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triptych.api.common import Place, Settings, as_a_command
from triptych.api.models import load
from triptych.errors import InputError

if TYPE_CHECKING:
    from triptych.evaluation.scorer import Scorer
    from triptych.runs.evaluation_data import EvaluationData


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

    with as_a_command():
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
