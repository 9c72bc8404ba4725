import contextlib
import gc
import json
import logging
import os
import sys
import tempfile
from pathlib import Path

OUTER_ENVIRONMENT = json.loads(os.environ.setdefault("TRIPTYCH_OUTER_ENVIRONMENT", json.dumps(dict(os.environ))))
"""For the tests that are marked as downloading from the hub. An xdist worker starts from the changed one."""
# Before any library reads them: no test may use the developer's accounts, caches or network.
_HOME = tempfile.TemporaryDirectory(prefix="triptych-tests-")
for _name in [name for name in os.environ if name.startswith(("WANDB_", "SLURM_", "SRUN_"))]:
    del os.environ[_name]
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HOME=f"{_HOME.name}/huggingface",
    NETRC=f"{_HOME.name}/netrc",
    ORT_DISABLE_TELEMETRY="1",
    TRIPTYCH_CACHE=f"{_HOME.name}/cache",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_CACHE_DIR=f"{_HOME.name}/wandb",
    WANDB_CONFIG_DIR=f"{_HOME.name}/wandb",
    WANDB_DATA_DIR=f"{_HOME.name}/wandb",
    WANDB_ERROR_REPORTING="false",
    OMP_NUM_THREADS="1",
)

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

from tests.support import tiny  # noqa: E402
from tests.support.commands import triptych  # noqa: E402

# The benchmarks measure memory with `resource`, which Windows lacks.
collect_ignore = ["test_benchmarks.py"] if sys.platform == "win32" else []

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """The workers share their compiled kernels, which are named by their source."""
    shared, own = session.config.rootpath / ".pytest_cache" / "kernels", Path(_HOME.name, "cache", "kernels")
    with contextlib.suppress(OSError):  # Windows may refuse the link.
        shared.mkdir(parents=True, exist_ok=True)
        own.parent.mkdir(exist_ok=True)
        own.symlink_to(shared)


def pytest_collection_finish():
    gc.freeze()  # Searching all of torch and transformers for garbage would take a tenth of the tests' time.


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def as_on_a_gpu(monkeypatch, caplog):
    """Opens the gate to CPU tensors, and gives a function that lists what has been said since."""
    from triptych.core.kernels import recurrence
    from triptych.core.kernels.cuda import gate

    monkeypatch.setattr(gate, "is_on_gpu", lambda x: True)
    monkeypatch.setattr(recurrence, "fits", lambda *arguments: False)  # Or the CPU's kernel would come first.
    caplog.set_level(logging.INFO, "triptych")
    gate.reset()
    yield lambda: [record.getMessage() for record in caplog.records if record.name.startswith("triptych")]
    gate.reset()


@pytest.fixture(scope="session")
def configs(tmp_path_factory):
    """By task, a config of a tiny model on tiny data."""
    return tiny.write_configs(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def trained(configs, tmp_path_factory):
    """Gives a task's finished run. It is shared, so a test that changes it works on a copy."""
    folder = tmp_path_factory.mktemp("trained")

    def run(task):
        if not (folder / task / "results.json").exists():
            epochs = 50 if task == "translation" else 8
            triptych("train", "--config", configs[task], "--run_dir", folder / task, "--trainer.max_epochs", epochs)
        return folder / task

    return run


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Gives the folder of a tiny random model of transformers. It is shared too."""
    from tests.support.published import publish

    folder = tmp_path_factory.mktemp("published")
    return lambda name: folder / name if (folder / name).exists() else publish(name, folder / name)
