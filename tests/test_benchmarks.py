"""That the benchmark compares like with like. No test here asserts a speed."""

import json
import subprocess
import sys
from dataclasses import replace

import ctranslate2
import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import triptych
from benchmarks import small_runs
from benchmarks.speed import beam_peers, marian, operations, report, training, training_peers
from benchmarks.speed.job import Job
from benchmarks.speed.suite import SUITE
from tests.support import tiny
from tests.support.commands import ROOT
from tests.support.commands import triptych as command
from tests.support.hub import fetched
from tests.support.tasks import task_from

DATA = {"translation_training": "translation", "document_training": "documents", "vit_training": "images"}
DATA |= {"llama_training": "language_model"}


def shaped_like(name, configs, task=None, *flags):
    """The benchmark's model, on tiny data."""
    data = task_from(configs[task or DATA[name]]).data.options.path
    config = Job(name, "", None, "cpu", 0).config
    return task_from(config, "--data.path", data, "--model.core.backend=explicit", *flags)


@pytest.mark.parametrize("name", DATA)
def test_a_peer_has_the_same_weights_to_train_and_the_count_of_operations_is_torchs(configs, name):
    task = shaped_like(name, configs)
    shape = training.shape_of(task.config, task.data)
    peer, loss = training_peers.PEERS[shape["task"]](shape, "eager")
    ours, theirs = (
        sum(weight.numel() for key, weight in model.named_parameters() if not key.endswith("embed_positions.weight"))
        for model in (task.network, peer)
    )
    assert theirs - ours == (shape["width"] if name == "document_training" else 0)  # BERT's one segment vector.
    batch = task.data.collate(task.data.plan.rows[:1])
    assert loss(batch).isfinite()
    with FlopCounterMode(display=False) as counter:
        task.network(*(batch[key] for key in ("source", "target", "inputs") if key in batch))
    length = batch["inputs"].shape[1] if name == "llama_training" else 0
    masked = 2 * shape["layers"] * shape["width"] * length * (length - 1)  # torch counts the hidden half too.
    counted = training._counted(batch, shape)["flops"] / 3
    assert counted + masked == pytest.approx(counter.get_total_flops(), rel=0.02)


@pytest.mark.slow
def test_the_minilm_peer_trains_the_same_network(configs):
    folder = fetched("sentence-transformers/all-MiniLM-L6-v2")
    task = shaped_like("minilm_training", configs, "documents", f"--model.pretrained={folder}", "--model.pooling=cls")
    shape, batch = training.shape_of(task.config, task.data), task.data.collate(task.data.plan.rows[:4])
    peer, _ = training_peers.PEERS["documents"](shape, "eager")
    tokens = batch["inputs"]
    expected = peer.eval().bert(tokens, attention_mask=tokens != 0).last_hidden_state[:, 0]
    assert_close(task.network.eval().features(tokens), expected, atol=1e-4, rtol=1e-4)
    trained = (sum(w.numel() for w in model.parameters() if w.requires_grad) for model in (task.network, peer))
    assert next(trained) == pytest.approx(next(trained), rel=0.01)
    assert training._counted(batch, shape)["real"] == tokens.count_nonzero()


def test_a_beam_multiplies_the_decoders_operations_alone():
    shape = {"width": 2, "layers": 1, "feedforward": 3, "vocabulary": 5}
    one, three = (operations.translator(shape, [(1, 1)], beam) for beam in (1, 3))
    assert (one, three) == (64 + 16 + (84 + 24), 64 + 16 + 3 * (84 + 24))


def test_converted_weights_translate_the_same_in_marian_and_ctranslate2(configs, tmp_path):
    flags = "--model.core.norm_placement=post", "--trainer.max_epochs=12", "--trainer.check_val_every_n_epoch=12"
    command("train", "--config", configs["translation"], *flags, "--run_dir", tmp_path / "run")
    ours, job = triptych.load(tmp_path / "run", "cpu"), Job("beam_search", str(tmp_path), None, "cpu", 0)
    theirs = marian.to_marian(ours.network.state_dict(), training.shape_of(ours.config, ours))
    source, target = torch.randint(3, 200, (2, 3, 6))
    assert_close(theirs(source, decoder_input_ids=target).logits, ours.network(source, target), atol=1e-4, rtol=1e-4)
    theirs.save_pretrained(tmp_path / "marian")
    marian.write_ctranslate2(theirs, tmp_path / "ctranslate2")
    sources = ours.encode([source for source, _ in tiny.pairs(20)])
    expected = [beam[0].tokens for beam in ours.hypotheses(sources, replace(ours.config.search, max_length=30))]
    ended = [[*source, marian.END] for source in sources]
    assert beam_peers.marian_search(job)(ended, 30) == expected
    # CTranslate2's search stops by a rule of its own, so it is held to the same probabilities.
    found = beam_peers.ctranslate2_search(job)(ended, 30)
    as_text = ([list(map(str, tokens)) for tokens in side] for side in (ended, found))
    scores = ctranslate2.Translator(str(tmp_path / "ctranslate2")).score_batch(*as_text)
    losses = [loss for loss, _ in ours.losses(sources, found)]
    assert [-sum(score.log_probs) for score in scores] == pytest.approx(losses, abs=1e-3)


def test_the_ratio_is_the_median_of_each_rounds_own():
    def runs(*seconds):
        return [{"units": 12, "flops": 60, "seconds": s, "megabytes": s, "outputs": ["a", s]} for s in seconds]

    found = {"triptych": runs(1, 2, 4), "peer at its best": runs(3, 3, 8)}
    result = report.summarise(SUITE["beam_search"], {"matmul_rate": 100}, found)
    assert (result["ratio"], result["spread"]) == (2, [1.5, 3])
    expected = {"speed": 4, "megabytes": 8, "matmul_share": 0.2, "same_outputs": 0.5}
    assert result["contenders"]["peer at its best"].items() >= expected.items()


def test_what_compiling_gains_is_taken_within_each_side():
    seconds = {"triptych": 6, "triptych, compiled": 3, "peer": 12, "peer, compiled": 4}
    runs = {name: [{"units": 1, "seconds": s}] for name, s in seconds.items()}
    first_pass = dict(zip(seconds, (1, 31, 2, 22), strict=True))
    result = report.summarise_compiled(SUITE["vit_training"], {"best": {}}, {"runs": runs, "first_pass": first_pass})
    cells = "2.00× (2.00 to 2.00) | 3.00× (3.00 to 3.00) | 1.33× (1.33 to 1.33) | 30 and 20 |"
    assert report.tables({"vit_training": result}).endswith(cells)


def test_runs_for_a_core_hour_follow_from_the_seconds_of_all_tasks():
    seconds = {("a", "before"): 10, ("a", "now"): 2, ("b", "before"): 2, ("b", "now"): 2}
    rows = [
        {"task": task, "side": side, "seconds": taken, "steps": 5, "metric": "test/loss", "score": 1 / taken}
        for (task, side), taken in seconds.items()
    ]
    result = small_runs.summarise(rows)
    assert (result["ratio"], result["runs_per_core_hour"]) == (3, {"before": 600, "now": 1800})
    assert "| softmax | a | 10.0 | 2.0 | 5.00× | test/loss | 0.100 | 0.500 |" in small_runs.tables({"softmax": result})
    with pytest.raises(SystemExit, match="differ in the steps"):
        small_runs.summarise([rows[0] | {"steps": 6}, *rows[1:]])


@pytest.mark.slow
def test_small_runs_of_one_checkout_score_the_same_on_both_sides(tmp_path):
    command = [sys.executable, "-m", "benchmarks.small_runs", "parity", "--json", "--against", ROOT, "--work", tmp_path]
    results = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    assert list(results) == ["softmax", "gated_delta"]
    for result in results.values():
        assert result["tasks"]["parity"]["score"]["before"] == result["tasks"]["parity"]["score"]["now"]


@pytest.mark.slow
def test_the_command_runs_every_contender(tmp_path):
    arguments = "vit_training", "--rounds=1", "--steps=1", "--json", "--work", tmp_path
    done = subprocess.run([sys.executable, "-m", "benchmarks", *arguments], cwd=ROOT, capture_output=True, check=True)
    result = json.loads(done.stdout)["vit_training"]
    speeds = {name: contender["speed"] for name, contender in result["contenders"].items()}
    assert list(speeds) == list(SUITE["vit_training"].contenders)
    assert result["ratio"] == pytest.approx(speeds["triptych"] / speeds["peer at its best"])
