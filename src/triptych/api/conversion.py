"""Converting from Python. The command line calls `conversion_report` too."""

from collections.abc import Sequence
from os import fspath
from pathlib import Path
from typing import Any

from triptych.api.common import Place, Settings, as_a_command, as_folder

LAYER_STEPS, LAYER_LR = 200, 3e-3


def convert(
    model: Place,
    overrides: Settings,
    run_dir: Place | None = None,
    *,
    keep: int | None = None,
    layer_steps: int = LAYER_STEPS,
    layer_lr: float = LAYER_LR,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Runs or continues `triptych convert`, and returns the content of its conversion.json."""
    from triptych.runs.python_settings import as_flags

    with as_a_command():
        stage = {"keep": keep, "layer_steps": layer_steps, "layer_lr": layer_lr}
        return conversion_report(model, as_flags(overrides), run_dir=run_dir, trust_code=trust_code, **stage)[0]


def conversion_report(
    model: Place, flags: Sequence[str], *, run_dir: Place | None, trust_code: bool, **first_stage: Any
) -> tuple[dict[str, Any], Path]:
    from triptych._support.terminal import quieten_libraries
    from triptych.studies.conversion.stages import convert

    quieten_libraries()
    folder = as_folder(run_dir) or Path("runs", f"convert-{Path(model).name}")
    return convert(fspath(model), flags, folder, trust=trust_code, **first_stage), folder
