import math
import shutil

import pytest
import torch

from tests.support import tiny
from tests.support.commands import ROOT, checkpoint, refusal, results, train, triptych
from triptych import InputError, load

KEY = "--model.core.attention"
VARIANTS = """--model.core.positions={} --model.core.key_value_heads=1 --model.core.qk_norm=true --model.core.window=2
    --model.core.gated_output=true --model.core.norm=rms --model.core.activation=swiglu --model.core.layer_scale=0.5
    --model.core.stochastic_depth=0.1 --model.optimizer.name=muon --model.optimizer.schedule=wsd
    --trainer.precision={}"""


@pytest.fixture
def source(tmp_path):
    return shutil.copy(ROOT / "examples" / "sink_attention.py", tmp_path / "mine.py")


def sinks(run):
    return {name: weight for name, weight in checkpoint(run)["state_dict"].items() if name.endswith("sink")}


@pytest.mark.parametrize(
    ("positions", "precision"), [pytest.param("rotary", "bf16-mixed", marks=pytest.mark.slow), ("relative", "32-true")]
)
@pytest.mark.parametrize("task", tiny.TASKS)
def test_all_variants_at_once_train_in_every_task(configs, tmp_path, task, positions, precision):
    triptych("train", "-c", configs[task], "--run_dir", tmp_path, *VARIANTS.format(positions, precision).split())
    model = load(tmp_path)
    guessing = math.log(len(getattr(model, "classes", model.tokenizer)))
    assert results(tmp_path)["metrics"]["test/loss"] < 0.9 * guessing


@pytest.mark.parametrize("task", tiny.TASKS)
@pytest.mark.slow
def test_one_class_replaces_the_attention_of_every_task(configs, tmp_path, source, task):
    flags = (f"{KEY}.source", f"{source}:SinkAttention", f"{KEY}.args.start", -2)
    outcome = triptych("train", "-c", configs[task], "--run_dir", tmp_path / "run", *flags)
    assert outcome.out.endswith("--trust_code\n")
    assert len(sinks(tmp_path / "run")) == (3 if task == "translation" else 1)
    assert all(((sink + 2).abs() < 0.5).all() and (sink != -2).all() for sink in sinks(tmp_path / "run").values())


@pytest.mark.slow
def test_it_can_be_limited_to_kinds_and_layers(configs, tmp_path, source):
    flags = (f"{KEY}.source", f"{source}:SinkAttention", f"{KEY}.kinds", "[cross]", f"{KEY}.layers", "[1]")
    triptych(
        "train",
        "-c",
        configs["translation"],
        "--run_dir",
        tmp_path / "run",
        "--model.core.layers",
        2,
        "--trainer.max_steps",
        1,
        *flags,
    )
    assert list(sinks(tmp_path / "run")) == ["network.decoder.blocks.1.cross_attention.sublayer.step.sink"]
    assert "match no layer" in refusal("train", "-c", configs["images"], *flags)


def test_loading_needs_permission_and_uses_the_code_of_training(configs, tmp_path, source):
    run, marker = tmp_path / "run", tmp_path / "imported"
    source.write_text(source.read_text() + f"\nopen({str(marker)!r}, 'w').close()\n")
    # Another process trains, so that this one has never run the code.
    train("-c", configs["documents"], "--run_dir", run, f"{KEY}.source", f"{source}:SinkAttention")
    marker.unlink()
    with pytest.raises(InputError, match="trust_code"):
        load(run)
    for command in (["predict", run], ["evaluate", run], ["export", run, tmp_path / "out"], ["train", "--resume", run]):
        assert "--trust_code" in refusal(*command)
    assert not marker.exists()
    expected = load(run, trust_code=True).embed(["rain"])
    assert marker.exists()

    source.write_text(source.read_text().replace("** -0.5", "** -1"))
    assert "has been edited" in refusal("train", "--resume", run, "--trust_code", "--trainer.max_epochs", 9)
    triptych("export", run, tmp_path / "out", "--trust_code")
    assert torch.equal(load(tmp_path / "out", trust_code=True).embed(["rain"]), expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["source={}"], "must be FILE.py:Name"),
        (["source={}:Missing"], "has no Missing"),
        (["source=nowhere.py:Mine"], "nowhere.py does not exist"),
        (["source=no_such_package.Mine"], "cannot be imported"),
        (["source={}:SinkAttention", "args.strat=1"], "unexpected keyword argument 'strat'"),
        (["source={}:SinkAttention", "layers=[0,5]"], "there is no layer 5"),
    ],
)
def test_mistakes_get_one_line(configs, source, flags, message):
    assert message in refusal("train", "-c", configs["images"], *(f"{KEY}.{flag.format(source)}" for flag in flags))


@pytest.mark.parametrize(
    ("output", "said"),
    [
        ("F.scaled_dot_product_attention(query, key, value)", "error: The model leaks the future"),
        ("query, None, query.sum()", "error: Mine returns 3 values"),
        ("query, query.sum()", "error: Mine's second value is not its weights"),
        ("query[..., :1]", "error: Mine's output has the shape"),
    ],
)
def test_training_checks_the_class_first(configs, tmp_path, output, said):
    lines = [
        "import torch, torch.nn.functional as F",
        "class Mine(torch.nn.Identity):",
        "    def forward(self, query, key, value, visibility):",
    ]
    (tmp_path / "mine.py").write_text("\n".join([*lines, f"        return {output}"]))
    flags = (f"{KEY}.source", f"{tmp_path}/mine.py:Mine", "--trainer.max_steps", 1, "--run_dir", tmp_path / "run")
    assert said in triptych("train", "-c", configs["language_model"], *flags, check=False).err


CLASSES = """
import torch
from triptych.core import Visibility, attend
from triptych.tasks.language_model.model import LanguageModel

class Idle(torch.nn.Module):
    def __init__(self, core):
        super().__init__()
        self.unused = torch.nn.Linear(3, 3)

    def forward(self, query, key, value, visibility):
        return attend(query, key, value, visibility)

class Opens(torch.nn.Module):
    def __init__(self, core):
        super().__init__()
        self.register_buffer("gate", torch.zeros(()))

    def forward(self, query, key, value, visibility):
        leak = self.gate.clone() * value.roll(-1, 2)[:, :, -query.shape[2] :]
        self.gate += 0.1 * self.training
        return attend(query, key, value, visibility)[0] + leak

class Sometimes(torch.nn.Module):
    def __init__(self, core, when):
        super().__init__()
        self.when, self.calls = when, 0

    def forward(self, query, key, value, visibility):
        self.calls += self.training
        return attend(query, key, value, None if eval(self.when) else visibility)

class Convolved(LanguageModel):
    def features(self, tokens, cache=None):
        x = self.embedding(tokens, start=cache.length if cache else 0)
        return self.decoder(x + x.roll(-1, 1), Visibility(causal=True), cache=cache)

class RandomFeatures(torch.nn.Module):
    def __init__(self, core):
        super().__init__()
        self.register_buffer("features", torch.randn(core.head_width, core.head_width), persistent=False)

    def forward(self, query, key, value, visibility):
        return attend(query, key, value @ self.features, visibility)
"""


@pytest.fixture
def briefly(configs, tmp_path):
    (tmp_path / "classes.py").write_text(CLASSES)
    return "train", "-c", configs["language_model"], "--trainer.max_steps", 3, "--run_dir"


def test_a_class_with_an_unused_random_weight_scores_as_the_built_in_one(briefly, tmp_path):
    triptych(*briefly, tmp_path / "a")
    triptych(*briefly, tmp_path / "b", f"{KEY}.source", f"{tmp_path}/classes.py:Idle")
    assert results(tmp_path / "a")["metrics"] == results(tmp_path / "b")["metrics"]
    findings = results(tmp_path / "b")["attention"]
    assert findings["leaks"] == []
    assert [finding.split(":")[0] for finding in findings["broken_invariants"]] == ["Idle breaks unused weights"]


def test_a_leak_that_opens_in_training_leaves_no_results_unless_it_is_meant(briefly, tmp_path):
    flags = f"{KEY}.source", f"{tmp_path}/classes.py:Opens"
    assert "after training" in refusal(*briefly, tmp_path / "a", *flags)
    assert not (tmp_path / "a" / "results.json").exists()
    assert "leaks the future" in triptych(*briefly, tmp_path / "b", *flags, f"{KEY}.allow_leak", True).out
    assert results(tmp_path / "b")["attention"]["leaks"][-1].startswith("after training")


def test_a_leak_outside_the_stack_stops_the_run(briefly, tmp_path):
    flags = "--model.network.source", f"{tmp_path}/classes.py:Convolved"
    assert "before training, in the network, a later token" in refusal(*briefly, tmp_path / "a", *flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    "when",
    ["len(query) > 3", "query.dtype == torch.bfloat16", "self.training and torch.rand(()) < 0.3", "self.calls > 2"],
)
def test_a_leak_that_only_training_brings_out_stops_the_run(briefly, tmp_path, when):
    flags = f"{KEY}.source", f"{tmp_path}/classes.py:Sometimes", f"{KEY}.args.when", when
    flags += ("--trainer.precision", "bf16-mixed" if "bfloat16" in when else "32-true")
    assert "leaks the future" in refusal(*briefly, tmp_path / "a", *flags)


@pytest.mark.slow
def test_a_leak_past_the_trained_length_gets_no_score(briefly, tmp_path):
    flags = f"{KEY}.source", f"{tmp_path}/classes.py:Sometimes", f"{KEY}.args.when", "key.shape[2] > 24"
    triptych(*briefly, tmp_path / "a", *flags)
    assert "leaks the future" in refusal("evaluate", tmp_path / "a", "--trust_code", "--data.max_length", 48)


def test_a_class_of_the_users_is_scored_on_longer_windows_as_softmax_is(configs, tmp_path):
    flags = (
        "-c",
        configs["language_model"],
        "--model.test_longer=[2]",
        "--trainer.max_steps=2",
        "--model.core.dropout=0",
    )
    own = f"{KEY}.source", f"{ROOT}/examples/softmax_in_disguise.py:SoftmaxInDisguise"
    triptych("train", *flags, "--run_dir", tmp_path / "a")
    triptych("train", *flags, *own, "--run_dir", tmp_path / "b")
    assert results(tmp_path / "b")["metrics"] == pytest.approx(results(tmp_path / "a")["metrics"], rel=1e-3)


def test_random_values_that_a_class_does_not_save_load_as_they_were(briefly, tmp_path):
    triptych(*briefly, tmp_path / "a", f"{KEY}.source", f"{tmp_path}/classes.py:RandomFeatures", "--seed_everything", 7)
    torch.manual_seed(1)
    (again,) = triptych("evaluate", tmp_path / "a", "--trust_code", "--json").objects
    assert again["metrics"]["test/loss"] == pytest.approx(results(tmp_path / "a")["metrics"]["test/loss"])


def test_fsdp2_refuses_a_scalar_weight_in_one_line(briefly, tmp_path):
    (tmp_path / "scalar.py").write_text(CLASSES.replace("torch.nn.Linear(3, 3)", "torch.nn.Parameter(torch.ones(()))"))
    flags = f"{KEY}.source", f"{tmp_path}/scalar.py:Idle", "--trainer.strategy", "fsdp2", "--trainer.devices", 2
    assert "cannot shard the scalar" in refusal(*briefly, tmp_path / "a", *flags)
