"""Choosing data.num_workers. The Trainer is a stand-in that names a GPU, and the workers are real."""

import pickle
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import loky
import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment

from tests.support import tiny
from tests.support.commands import HUNG, ROOT
from tests.support.reading import documents, images
from triptych._support.pickling import pickled
from triptych.tasks.images.config import Augmentation

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux chooses workers"),
    pytest.mark.filterwarnings("ignore"),
]
CROPPED = {"augmentation": Augmentation(crop_scale=0.3, flip=True), "batch_size": 2}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return tiny.write_images(tmp_path_factory.mktemp("photos"))


def loader(data, device="cuda", *, cores=64, devices=1, shared_memory=1 << 34, cluster=None):
    strategy = SimpleNamespace(root_device=torch.device(device), cluster_environment=cluster)
    state = SimpleNamespace(status="initializing")
    data.prepare_data()
    data.trainer = SimpleNamespace(strategy=strategy, num_devices=devices, world_size=devices, state=state)
    with (
        mock.patch.object(loky, "cpu_count", return_value=cores),
        mock.patch("shutil.disk_usage", return_value=SimpleNamespace(total=shared_memory)),
    ):
        return data.train_dataloader()


def test_the_number_follows_the_device_the_data_and_the_cores(photos, tmp_path):
    texts = tiny.write_table(tmp_path / "texts.csv", tiny.documents())
    assert loader(images(photos, **CROPPED), "cpu").num_workers == 0
    assert loader(images(photos, **CROPPED)).num_workers == 16
    assert loader(images(photos, **CROPPED), devices=8).num_workers == 7
    assert loader(images(photos, **CROPPED), devices=8, cores=4).num_workers == 0
    assert loader(images(photos, batch_size=2)).num_workers == loader(documents(texts, batch_size=2)).num_workers == 2


@pytest.mark.parametrize("number", [0, 3])
def test_a_number_that_is_set_is_kept(photos, number):
    assert loader(images(photos, num_workers=number, **CROPPED), shared_memory=1).num_workers == number


def test_a_slurm_task_has_its_own_cores(photos, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "6")
    assert loader(images(photos, **CROPPED), devices=4, cores=6, cluster=SLURMEnvironment()).num_workers == 5


@pytest.mark.parametrize(
    ("variables", "workers"),
    [
        ({"SLURM_CPUS_PER_TASK": "6", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "1"}, 2),
        ({"SLURM_CPUS_PER_TASK": "6", "SLURM_NTASKS": "2", "SLURM_NNODES": "2"}, 2),
        ({"SLURM_CPUS_PER_TASK": "6", "SLURM_NTASKS": "2"}, 5),
        ({"SRUN_CPUS_PER_TASK": "6"}, 2),
    ],
    ids=["one task of srun", "a task a node", "two tasks without srun", "a study's job"],
)
def test_devices_share_the_cores_that_slurm_has_allotted(photos, variables, workers):
    with mock.patch.dict("os.environ", variables):
        assert loader(images(photos, **CROPPED), devices=2).num_workers == workers


def test_tasks_that_see_one_gpu_each_share_their_nodes_memory(photos):
    room = 2 * 3 * 2 * (3 * 8 * 8 + 3) * 4 * 12
    with mock.patch.dict("os.environ", SLURM_NTASKS="8", SLURM_NTASKS_PER_NODE="4", SLURM_NNODES="2"):
        assert loader(images(photos, **CROPPED), shared_memory=room, cluster=SLURMEnvironment()).num_workers == 3


def test_batches_must_fit_in_shared_memory(photos):
    batch = 2 * (3 * 8 * 8 + 3) * 4
    with mock.patch("triptych.data.loader.logger") as logger:
        assert loader(images(photos, **CROPPED), shared_memory=2 * 3 * batch * 5).num_workers == 5
    assert "--shm-size" in logger.warning.call_args.args[0]


@pytest.mark.slow
def test_chosen_workers_give_the_batches_of_none(photos):
    chosen, none = loader(images(photos, **CROPPED), cores=3), loader(images(photos, **CROPPED), "cpu")
    assert chosen.num_workers == 2
    for _epoch in range(2):
        assert torch.equal(*(torch.cat([batch["inputs"] for batch in batches]) for batches in (chosen, none)))


@pytest.mark.slow
def test_a_script_ends_though_its_loader_still_has_workers(photos):
    script = f"""from tests.support.reading import images
loader = images({str(photos)!r}, num_workers=1).train_dataloader()
print(len(list(loader)))"""
    ended = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=HUNG)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert int(ended.stdout) == len(images(photos).plan)


@pytest.mark.parametrize("number", [None, 1])
def test_workers_are_never_forked(photos, number):
    assert loader(images(photos, num_workers=number)).multiprocessing_context.get_start_method() == "spawn"


def test_a_worker_maps_the_examples_and_is_sent_no_copy_of_them(tmp_path):
    rows = [(f"{number} " + "red green blue " * 300, "ab"[number % 2]) for number in range(60)]
    data = documents(table := tiny.write_table(tmp_path / "texts.csv", rows))
    batch = data.collate(first := data.plan.rows[:2])
    assert len(sent := pickled(data)) < table.stat().st_size / 10
    assert torch.equal(pickle.loads(sent).collate(first)["inputs"], batch["inputs"])


@pytest.mark.slow
def test_workers_serve_a_scripts_own_class_without_running_the_script_again(photos, tmp_path):
    (tmp_path / "script.py").write_text(f"""from functools import cached_property
from triptych.tasks.images.data import ImageData
class Marked(ImageData):
    @cached_property
    def mark(self):
        return 7
    def collate(self, rows):
        return super().collate(rows) | dict(mark=self.mark)
print("started", flush=True)
print(set(b["mark"] for b in Marked(Marked.options_type(path={str(photos)!r}, num_workers=1)).train_dataloader()))""")
    ended = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=HUNG)
    assert (ended.stdout, ended.stderr) == ("started\n{7}\n", "")
