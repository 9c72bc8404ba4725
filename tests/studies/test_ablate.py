import csv
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from tests.support import mishaps
from tests.support.commands import HUNG, ROOT, checkpoint, finish, refusal, results, triptych, wait_until
from tests.support.studies import arms
from triptych.runs.config import parse_config
from triptych.runs.shared_start import shared_start
from triptych.storage.config_files import read_config, write_run_config
from triptych.studies.executors import find_slots
from triptych.studies.process import permit_training, start_run, stop_training, write_plan
from triptych.studies.records import record_arm
from triptych.studies.variants import parse_variation


def report(folder):
    with (folder / "report.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_values_may_be_lists():
    assert parse_variation("a.b=[encoder,cross], null") == ("a.b", ["[encoder,cross]", "null"])


def test_runs_are_spread_over_the_visible_gpus(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    slots = find_slots(None, [{"devices": "auto", "accelerator": "auto"}])
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots] == ["3", "5"]
    assert find_slots(None, [{"devices": 2, "accelerator": "auto"}]) == [{}]


@pytest.mark.parametrize(
    ("devices", "jobs", "cards"),
    [(2, 3, ["2,3", "4,5", "6,7"]), ("4", 2, ["2,3,4,5", "6,7,2,3"]), ([1, 2], 2, [None] * 2), (-1, 2, [None] * 2)],
)
def test_runs_on_several_gpus_get_cards_of_their_own_unless_they_name_them(monkeypatch, devices, jobs, cards):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 6)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,4,5,6,7")
    slots = find_slots(jobs, [{"devices": devices, "accelerator": "auto"}])
    assert [slot.get("CUDA_VISIBLE_DEVICES") for slot in slots] == cards


@pytest.mark.slow
def test_a_study_survives_a_failed_run_continues_and_notices_an_edit(configs, tmp_path):
    source, study = shutil.copy(ROOT / "examples" / "sink_attention.py", tmp_path / "mine.py"), tmp_path / "study"
    command = ["ablate", "-c", configs["documents"], "--run_dir", study, "--seeds", 2, "--wandb.mode", "offline"]
    command += ["--tune=1"]
    command += [
        f"--model.core.attention.source={source}:SinkAttention",
        "--vary",
        "model.core.attention.args.start=-3,3",
    ]
    blocked = study / "documents" / "start=3" / "seed-0" / ".lock"
    blocked.parent.mkdir(parents=True)
    blocked.write_text("A file of the user's where the run's lock must go.")
    assert "documents, start=3, seed 0" in refusal(*command)
    assert [(row["seeds"], row["verdict"]) for row in report(study)] == [
        ("2", "baseline"),
        ("1", "too few seeds to tell"),
    ]

    blocked.unlink()
    outcome = triptych(*command, "--metric", "loss")
    assert "4 runs in" in outcome.err
    assert "1 to train" in outcome.err
    losses = [
        [results(run)["metrics"]["validation/loss"] for run in sorted(study.glob(f"*/start={v}/*"))] for v in (-3, 3)
    ]
    assert len({*losses[0], *losses[1]}) == 4
    row = report(study)[1]
    assert float(row["difference"]) == pytest.approx(np.mean(losses[1]) - np.mean(losses[0]))
    assert row["verdict"] in outcome.out
    assert f"| start=3 | 2 | {np.mean(losses[1]):.4f} ± " in (study / "report.md").read_text(encoding="utf-8")
    assert Image.open(study / "report.png").width > 500
    assert {yaml.safe_load(path.read_bytes())["wandb"]["group"] for path in study.glob("*/*/*/config.yaml")} == {
        "study"
    }
    assert "documents: test/macro_f1" in triptych(*command, "--split", "test").out

    assert "model.optimizer.lr 0.01 → 0.5" in refusal(*command, "--model.optimizer.lr", 0.5)
    source.write_text(source.read_text().replace("** -0.5", "** -1"))
    assert "has been edited" in refusal(*command)


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ("model.core.heads=2,3", "documents with heads=3: model.core.heads (3) must divide"),
        ("model.pooling=mean,attention", "documents with pooling=attention"),
        ("data.lowercase=true,false", "images with lowercase=true: data.lowercase is not a setting"),
        ("model.core.heads", "--vary takes KEY=a,b,c"),
        ("seed_everything=1,2", "use --seeds"),
        ("model.optimizer.lr=0.1,0.10", "the same run as lr=0.1"),
        ("trainer.limit_val_batches=0,1", "nothing to compare"),
    ],
)
def test_every_combination_is_checked_before_any_trains(configs, tmp_path, vary, message):
    command = ("ablate", "-c", configs["documents"], "-c", configs["images"], "--run_dir", tmp_path / "study")
    assert message in refusal(*command, "--vary", vary)
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_an_interrupted_study_of_several_tasks_continues(configs, tmp_path):
    command = ["ablate", "-c", configs["images"], "-c", configs["joint"], "--vary", "model.core.positions=none,alibi"]
    command += ["--seeds", 1, "--tune", 1, "--run_dir", tmp_path, "--trainer.max_epochs", 15]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    process = subprocess.Popen([sys.executable, "-m", "src", *map(str, command)], cwd=ROOT, **pipes)
    while process.poll() is None and not list(tmp_path.glob("*/*/*/checkpoints/last.ckpt")):
        pass
    process.terminate()
    stopped = finish(process, check=False)
    assert (stopped.code, "Repeat the command" in stopped.err) == (143, True)
    triptych(*command)
    assert [row["metric"].split("/", 1)[1] for row in report(tmp_path)[::2]] == [
        "macro_f1",
        "translation/bleu",
        "documents/macro_f1",
        "images/macro_f1",
    ]
    assert any("Resuming" in log.read_text(encoding="utf-8") for log in tmp_path.glob("*/*/*/train.log"))


@pytest.mark.slow
def test_a_studys_run_saves_when_stopped_without_a_signal(configs, tmp_path, monkeypatch):
    """On Windows, a signal from another process ends a run on the spot."""
    monkeypatch.delattr(subprocess.Popen, "send_signal")
    write_plan(tmp_path, parse_config([read_config(configs["documents"])], mishaps.FLAGS[:2], trust_code=True).settings)
    monkeypatch.setenv("MISHAP", mishaps.at(4, "wait_for_stop")["MISHAP"])
    permit_training(tmp_path)
    process = start_run(tmp_path)
    wait_until(lambda: process.poll() is not None or mishaps.is_waiting(tmp_path))
    stop_training(tmp_path)
    assert (process.wait(HUNG), checkpoint(tmp_path)["global_step"]) == (143, 4)


UNRULY = """import os, signal, torch
BUILT = []
class Unruly(torch.nn.Identity):
    def __init__(self, *arguments, act, **options):
        super().__init__()
        self.act = act
    def forward(self, logits, targets):
        BUILT.append(self.act)
        assert set(BUILT) == {self.act}, "It shares memory with another run."
        if self.act in ("crash", "kill_worker"):
            os.kill(os.getpid() if self.act == "crash" else os.getppid(), signal.SIGKILL)
            os._exit(1)
        return torch.nn.functional.cross_entropy(logits, targets)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends signals")
def test_runs_share_no_memory_and_outlive_each_others_crashes(configs, tmp_path):
    (tmp_path / "unruly.py").write_text(UNRULY)
    command = ["ablate", "-c", configs["documents"], "--run_dir", tmp_path / "study", "--seeds=1", "--jobs=1"]
    command += [f"--model.loss.source={tmp_path}/unruly.py:Unruly", "--trainer.max_steps=2", "--data.num_workers=1"]
    triptych(*command, "--tune=1", "--vary=model.loss.args.act=a,crash,b,kill_worker,c", check=False)
    assert [row["seeds"] for row in report(tmp_path / "study")] == list("10101")


@pytest.mark.parametrize("choice", [0, 1])
def test_the_arguments_of_a_sweeps_agent_are_accepted(configs, tmp_path, monkeypatch, choice):
    sweep = yaml.safe_load((ROOT / "examples" / "sweep.yaml").read_bytes())
    values = {
        key: spec["values"][choice] if "values" in spec else spec["min"] / 10
        for key, spec in sweep["parameters"].items()
    }
    passed = create_sweep_command_args({"args": {key: {"value": value} for key, value in values.items()}})["args"]
    assert (sweep["program"], sweep["command"][0], sweep["command"][-1]) == ("triptych", "${program}", "${args}")
    monkeypatch.setitem(os.environ, "WANDB_RUN_ID", "fromagent")
    small = ("--data.path", configs["images"].with_name("pictures"), "--trainer.max_steps", 1, "--run_dir", tmp_path)
    triptych(*sweep["command"][1:-1], *passed, *small)
    stored = yaml.safe_load((tmp_path / "config.yaml").read_bytes())["model"]
    assert {key: stored[key.split(".")[1]][key.split(".")[2]] for key in values} == values
    assert sweep["metric"]["name"] in results(tmp_path)["metrics"]
    assert json.loads((tmp_path / "wandb" / "identity.json").read_bytes())["id"] == "fromagent"


def plan(config, folder, *variations, overrides=()):
    return [arm.trial(0) for arm in arms(config, folder, *variations, overrides=overrides)]


def start_of(trial, folder):
    write_run_config(folder / "planned.yaml", trial.settings)
    config = parse_config([read_config(folder / "planned.yaml")])
    task = config.build_module(config.build_data())
    alone = task.seeded_network().state_dict()
    return alone | shared_start(config, task), alone


@pytest.mark.parametrize("task", ["language_model", pytest.param("joint", marks=pytest.mark.slow)])
def test_variants_start_equal_in_the_weights_that_they_share(configs, tmp_path, task):
    trials = plan(configs[task], tmp_path, "model.core.positions=learned,rotary", "model.core.gated_output=false,true")
    starts = [start_of(trial, tmp_path) for trial in trials]
    torch.testing.assert_close(*starts[0], rtol=0, atol=0)
    for (first, _), (second, _) in itertools.combinations(starts, 2):
        assert all(torch.equal(first[name], second[name]) for name in first.keys() & second.keys())


@pytest.mark.parametrize(
    "mixers", ["softmax,delta,differential", pytest.param("delta,[none,softmax],softmax", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_mixers_start_equal_in_the_weights_that_they_share(configs, tmp_path, mixers):
    varied = f"model.core.mixer={mixers}", "model.core.positions=learned,rotary"
    trials = plan(configs["language_model"], tmp_path, *varied, overrides=["--model.core.layers=2"])
    starts = [start_of(trial, tmp_path)[0] for trial in trials]
    for first, second in itertools.combinations(starts, 2):
        assert [name for name in first.keys() & second.keys() if not first[name].equal(second[name])] == []


def test_a_run_copies_shared_weights_but_not_one_whose_start_is_varied(configs, tmp_path):
    still = "train", "-c", configs["language_model"], "--trainer.max_steps", 1, "--model.optimizer.lr", 1e-9
    triptych(*still, "--run_dir", tmp_path / "a", "--model.core.layer_scale=0.1")
    like = '--model.start_like+={"model.core.layer_scale": 0.1, "model.core.gated_output": false}'
    triptych(
        *still, "--run_dir", tmp_path / "b", "--model.core.layer_scale=0.5", "--model.core.gated_output=true", like
    )
    first, second = (checkpoint(tmp_path / name)["state_dict"] for name in "ab")
    for name, weight in first.items():
        torch.testing.assert_close(second[name], 5 * weight if name.endswith("gain") else weight)


def test_the_baseline_is_planned_once_for_arguments_that_it_lacks(configs, tmp_path):
    source = f"model.core.attention.source=null,{ROOT}/examples/sink_attention.py:SinkAttention"
    trials = plan(configs["images"], tmp_path, "model.core.attention.args.start=-1,1", source)
    assert [trial.settings["model"]["core"]["attention"]["args"] for trial in trials] == [
        {},
        {"start": -1},
        {"start": 1},
    ]


@pytest.mark.parametrize(
    ("varied", "overrides", "betas"),
    [
        ([], ["--model.core.mixer_args.max_beta=2"], [2]),
        (["model.core.mixer_args.max_beta=1,2"], [], [1, 2]),
        (["model.core.mixer_args={max_beta: 1},{max_beta: 2}"], [], [1, 2]),
    ],
)
def test_a_mixers_argument_goes_to_the_variants_that_take_it(configs, tmp_path, varied, overrides, betas):
    overrides = [*overrides, "--model.core.positions=none", "--trainer.max_epochs=null"]
    trials = plan(configs["documents"], tmp_path, *varied, "model.core.mixer=softmax,delta", overrides=overrides)
    assert trials[0].name == "a, mixer=softmax, seed 0"
    arguments = [trial.settings["model"]["core"]["mixer_args"] for trial in trials]
    assert arguments == [{}, *({"max_beta": beta} for beta in betas)]


def test_a_mixers_argument_that_no_variant_takes_is_refused(configs, tmp_path):
    flags = "--vary", "model.core.mixer=softmax,linear", "--vary", "model.core.mixer_args.max_beta=1,2"
    assert "max_beta is no argument of" in refusal("ablate", "-c", configs["documents"], "--run_dir", tmp_path, *flags)


def test_an_override_of_the_varied_key_is_refused(configs, tmp_path):
    flags = "--vary", "model.core.heads=1,2", "--model.core.heads", 4
    assert "--vary sets it" in refusal("ablate", "-c", configs["images"], "--run_dir", tmp_path, *flags)


def test_the_users_thread_count_is_kept(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "999")
    assert find_slots(None, [{"devices": 1, "accelerator": "cpu"}]) == [{"OMP_NUM_THREADS": "999"}]


@pytest.mark.slow
def test_a_variant_that_leaks_is_reported_without_a_verdict(configs, tmp_path):
    forward = "def forward(self, query, key, value, visibility): return query + value.mean((0, 2), True)"
    (tmp_path / "mine.py").write_text(f"import torch\nclass Mine(torch.nn.Identity):\n    {forward}\n")
    command = ["ablate", "-c", configs["language_model"], "--run_dir", tmp_path, "--seeds", 1, "--trainer.max_steps", 1]
    command += [f"--model.core.attention.source={tmp_path}/mine.py:Mine", "--tune=1"]
    outcome = triptych(*command, "--vary", "model.core.attention.allow_leak=true,false", check=False)
    assert [(row["seeds"], row["verdict"]) for row in report(tmp_path)] == [(n, "no verdict: it leaks") for n in "10"]
    assert (outcome.code, len(list(tmp_path.glob("*/*/*/leak.json")))) == (1, 1)
    for text in (outcome.out, *((tmp_path / name).read_text("utf-8") for name in ("report.md", "report.csv"))):
        assert text.count("breaks batch independence") == 2
        assert "leaks the future" in text


def test_a_config_is_described_by_its_kind_of_task_and_its_data(configs, tmp_path):
    (arm, *_) = arms(configs["documents"], tmp_path, "model.core.norm=layer,rms")
    data = Path(read_config(configs["documents"])["data"]["path"]).name
    described = record_arm(arm, arm, [], [], "validation").description
    assert described == f"The kind of task is “documents”, and its data is “{data}”."
