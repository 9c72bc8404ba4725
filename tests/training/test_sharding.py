"""What FSDP2 sends between ranks, and ranks that have nothing to do."""

import json

import pytest
import torch

from tests.support import collectives
from tests.support.commands import checkpoint, logged, on_devices, train, triptych
from triptych._support.places import PRESETS
from triptych.storage.config_files import read_config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "once", "computed_in"), [("bf16-mixed", True, "torch.bfloat16"), ("32-true", False, "torch.float32")]
)
def test_fsdp2_follows_the_precision_and_reduces_once_a_step(configs, tmp_path, precision, once, computed_in):
    command = "-c", configs["translation"], "--model.core.dropout=0", "--model.core.positions=relative"
    command += "--trainer.accumulate_grad_batches=2", "--trainer.max_steps=3", "--model.optimizer.lr=0.002"
    triptych("train", *command, *on_devices(1), "--run_dir", tmp_path / "one")
    command += *on_devices(2), "--trainer.strategy=fsdp2", "--trainer.precision", precision, *collectives.FLAGS
    command += "--model.fsdp_reduce_once", once, "--model.activation_checkpointing=true"
    train(*command, "--run_dir", tmp_path / "two", env={"COLLECTIVES": str(tmp_path / "seen.json")})
    seen = json.loads((tmp_path / "seen.json").read_bytes())
    assert seen == {"reductions": [not once, True] * 3, "types": [computed_in]}
    assert {weight.dtype for weight in checkpoint(tmp_path / "two")["state_dict"].values()} == {torch.float32}
    for ours, theirs in zip(logged(tmp_path / "two"), logged(tmp_path / "one"), strict=True):
        for name in ("train/loss", "train/gradient_norm"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4 if precision == "32-true" else 3e-2)


@pytest.mark.parametrize(("batch", "warns"), [(3, True), (4, False)])
def test_a_rank_without_work_is_warned_of(configs, batch, warns):
    flags = "--trainer.devices=4", f"--data.batch_size={batch}", "--checkpoint.monitor=nothing"  # It stops there.
    outcome = triptych("train", "-c", configs["documents"], *flags, check=False)
    assert "checkpoint.monitor" in outcome.error
    assert ("Rank 3 has no work in 100% of the batches" in outcome.err) == ("no work" in outcome.err) == warns


@pytest.mark.parametrize("size", ["small", "medium", "large", "xl"])
def test_a_gpt2_preset_has_half_a_million_tokens_a_step_and_work_for_64_ranks(size):
    config = read_config(PRESETS / f"gpt2-{size}.yaml")
    assert config["data"]["batch_tokens"] * config["trainer"]["accumulate_grad_batches"] == 2**19
    assert config["data"]["batch_tokens"] // config["data"]["max_length"] % 64 == 0
