"""What a user's callback gives to `self.log` stands beside the run's own numbers."""

import pytest
from lightning import Callback

from tests.support import mishaps
from tests.support.commands import logged, triptych


class Counting(Callback):
    def on_train_batch_end(self, trainer, module, *arguments):
        module.log("trained", float(trainer.global_step))

    def on_validation_epoch_end(self, trainer, module):
        module.log("validated", float(trainer.global_step))


@pytest.mark.parametrize("stop", [None, 5, 7])
def test_a_users_numbers_are_in_the_row_of_their_step(configs, tmp_path, monkeypatch, stop):
    command = "-c", configs["documents"], "--run_dir", tmp_path, *mishaps.FLAGS, "--trainer.log_every_n_steps=4"
    command += f"--trainer.callbacks+={__name__}.Counting", "--trainer.max_steps=21"
    if stop:
        assert mishaps.stop_here(monkeypatch, stop, *command).code == 143
    triptych("train", *command)
    rows = logged(tmp_path)
    assert all("train/loss" in row for row in rows)
    trained = [(row["step"], row["trained"]) for row in rows if "trained" in row]
    assert trained == [(step, step) for step in (4, 8, 12, 16, 20, 21)]
    validated = [(row["step"], row.get("validated")) for row in rows if "validation/loss" in row]
    assert validated == [(7, 7), (14, 14), (21, 21)]
