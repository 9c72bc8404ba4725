"""Locates the presets, the samples and the cache, and finds the versions and commit that a result came from."""

import os
import platform
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

from triptych._support.version import __version__

_LIBRARIES = ("torch", "torchvision", "lightning", "torchmetrics", "datasets", "tokenizers", "sacrebleu")

_PACKAGE = Path(__file__).resolve().parents[1]
CHECKOUT = None if (_PACKAGE / "bundle").is_dir() else _PACKAGE.parents[1]
_ROOT = CHECKOUT or _PACKAGE / "bundle"
PRESETS = _ROOT / "configs"
SAMPLES = _ROOT / "data"


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "triptych"
    return Path(os.environ.get("TRIPTYCH_CACHE") or default)


def provenance() -> dict[str, Any]:
    versions = {"triptych": __version__, "python": platform.python_version()}
    return {"versions": versions | {name: version(name) for name in _LIBRARIES}, "commit": _commit()}


def _commit() -> str | None:
    """Returns the checkout's commit, with -dirty if it has uncommitted changes. An installed package has none."""
    if CHECKOUT is None or not (CHECKOUT / ".git").exists():
        return None
    command = ["git", "-C", str(CHECKOUT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
