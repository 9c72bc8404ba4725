"""Real models, for the slow tests."""

import os
import subprocess
import sys
from pathlib import Path

from tests.conftest import OUTER_ENVIRONMENT
from tests.support.commands import ROOT


def fetched(name):
    """In a process of its own, since this one is kept off the network."""
    script = "import sys; from triptych.pretrained.hub import fetch; print(fetch(sys.argv[1]))"
    environment = OUTER_ENVIRONMENT | {"PYTHONPATH": str(ROOT / "src")}
    return Path(os.fsdecode(subprocess.check_output([sys.executable, "-c", script, name], env=environment)).strip())
