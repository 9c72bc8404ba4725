"""Makes something happen at a chosen step of a real run. The environment says what, so the config stays the same."""

import os
import signal
import time
from pathlib import Path

import psutil
import torch
from lightning import Callback
from torch.testing import assert_close

from tests.support.commands import checkpoint, logged, results, triptych
from triptych.runs.checkpoints import Checkpoints

FLAGS = ("--trainer.callbacks", "tests.support.mishaps.Mishap", "--trust_code")


def at(step, what, rank=0):
    return {"MISHAP": f"{step} {what} {rank}"}


def assert_same_run(resumed, whole):
    for name in ("last", "best"):
        ours, theirs = checkpoint(resumed, name), checkpoint(whole, name)
        assert ours["global_step"] == theirs["global_step"]
        assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
        assert_close(ours["optimizer_states"][0]["state"], theirs["optimizer_states"][0]["state"], rtol=0, atol=0)
    assert logged(resumed) == logged(whole)
    assert results(resumed)["metrics"] == results(whole)["metrics"]
    saved = [[file.read_bytes() for file in sorted(run.rglob("model.safetensors"))] for run in (resumed, whole)]
    assert saved[0] == saved[1] != []


def stop_here(monkeypatch, step, *arguments):
    with monkeypatch.context() as patch:
        patch.setenv("MISHAP", at(step, "sigterm")["MISHAP"])
        return triptych("train", *arguments, check=False)


def is_waiting(run):
    return (run / "waiting").exists()


class Mishap(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if folder := os.environ.get("MISHAP_RECORD"):
            with Path(folder, f"rank{trainer.global_rank}.txt").open("a") as file:
                print(batch["seed"], torch.rand(()).item(), *batch["rows"], file=file)
        steps, what, rank = os.environ.get("MISHAP", "0 nothing -1").split()
        if str(trainer.global_step) in steps.split(",") and trainer.global_rank == int(rank):
            getattr(self, what)(trainer, module)

    def on_test_batch_end(self, trainer, module, *arguments):
        step, what, _ = os.environ.get("MISHAP", "0 nothing -1").split()
        if step == "test":
            getattr(self, what)(trainer, module)

    def sigterm(self, trainer, module):
        signal.raise_signal(signal.SIGTERM)

    def sigterm_after_wandb(self, trainer, module):
        """As when SLURM signals every process of a job, and wandb's is the quicker."""
        services = [child for child in psutil.Process().children() if child.name().startswith("wandb")]
        for service in services:
            service.terminate()
        psutil.wait_procs(services)
        self.sigterm(trainer, module)

    def wait_for_stop(self, trainer, module):
        """Lets the test stop the run from outside, at a known step."""
        checkpoints = next(callback for callback in trainer.callbacks if isinstance(callback, Checkpoints))
        (checkpoints.folder.path / "waiting").touch()
        while not checkpoints.stop.signal_number:
            time.sleep(0.05)

    def ctrl_c(self, trainer, module):
        os.killpg(0, signal.SIGINT)

    def preempt(self, trainer, module):
        os.killpg(0, signal.SIGTERM)

    def kill(self, trainer, module):
        os.kill(os.getpid(), signal.SIGKILL)

    def fault(self, trainer, module):
        raise RuntimeError("a fault that the test has planted")

    def nan(self, trainer, module):
        next(module.network.parameters()).data.fill_(torch.nan)

    def spoil_validation(self, trainer, module):
        """Makes the loss of the next validation NaN, and leaves the weights alone."""

        def spoil(trainer, module):
            module.scoring.evaluation.metrics["loss"] = torch.nan
            del self.on_validation_end

        self.on_validation_end = spoil

    def exhaust_memory(self, trainer, module):
        torch.empty(2**50, device=module.device)

    def fill_disk(self, trainer, module):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
