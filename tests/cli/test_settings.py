"""Changing a setting changes the run, and a setting that can have no effect is found."""

import json
import re
import shutil
from unittest import mock

import pytest
import yaml

from tests.support import tiny
from tests.support.commands import logged, refusal, results, triptych
from triptych.registry import TASKS, find_task
from triptych.runs.config import parse_config
from triptych.runs.parser import default_settings
from triptych.runs.unused import unused_settings
from triptych.storage.config_files import find_config, read_config


def table(text):
    """Each entry is a key, its value, and the flags that it needs."""
    return {key: rest for key, *rest in map(str.split, re.split(r"[;\n]", text.strip()))}


CHANGES_THE_RUN = table("""
seed_everything 1; model.label_smoothing 0.3; model.class_weights balanced --data.max_train=50
model.core.width 16; model.core.heads 4; model.core.layers 2; model.core.attention_width 16; model.core.feedforward 8
model.core.positions rotary; model.core.key_value_heads 1; model.core.qk_norm true
model.core.window 1 --model.core.layers=2; model.core.mixer linear; model.core.short_convolution 2
model.core.attention_sinks true; model.core.score_cap 0.1; model.core.rotary_base 2 --model.core.positions=rotary
model.core.gated_output true; model.core.norm rms; model.core.norm_epsilon 0.1; model.core.norm_placement post
model.core.activation relu; model.core.layer_scale 0.1; model.core.bias false; model.core.dropout 0.4
model.core.norm_bias false; model.core.qkv_bias true --model.core.bias=false
model.core.first_norm false; data.min_validation 1000
model.core.attention_dropout 0.4; model.core.stochastic_depth 0.5
model.optimizer.name muon; model.optimizer.muon_lr 0.1 --model.optimizer.name=muon; model.optimizer.lr 0.1
model.optimizer.layer_decay 0.5; model.optimizer.weight_decay 5; model.optimizer.betas [0.1,0.2]
model.optimizer.epsilon 0.1; model.optimizer.schedule constant; model.optimizer.warmup 3
model.optimizer.decay 0.9 --model.optimizer.schedule=wsd; model.optimizer.average_decay 0.9
model.scale_embeddings false; model.embedding_norm true; model.tie_embeddings false; model.decoder_layers 2
model.search.beam_size 1 --trainer.max_steps=90
model.search.length_penalty -5; model.search.no_repeat_ngram 1; model.search.max_length 1
model.head_norm false; model.head_activation relu; model.bigram_buckets 7; model.embedding_offset 1
model.adversarial_noise 0.1; model.patch_size 4; model.registers 1; model.loss_weight 3
model.stem_depth 2 --model.stem=convolutional; model.stem_full_resolution true --model.stem=convolutional
model.stem_whitening true --model.stem=convolutional
data.validation_fraction 0.3; data.test_fraction 0.3; data.max_held_out 1; data.max_train 12; data.split_seed 1
data.batch_size 5; data.batch_tokens 50; data.max_length 4; data.vocabulary_size 270; data.prefix Say
data.tokens bytes; data.shift_windows true
data.bleu_tokenizer char; data.long_documents ends --data.max_length=4; data.train_crop 2; data.token_dropout 0.5
data.image_size 4; data.augmentation.crop_padding 3; data.augmentation.crop_scale 0.3; data.augmentation.flip false
data.augmentation.alternate_flips true
data.center_crop 0.5; data.crop_originals false --data.augmentation.crop_scale=0.3
data.augmentation.randaugment 9; data.augmentation.mixup 5; data.augmentation.cutmix 1; data.augmentation.erasing 0.9
data.length 2; data.symbols 20; data.held_out 3; data.epoch_batches 2; model.test_longer [2]
data.sampling.translation 3; data.sampling.documents 3; data.sampling.images 3; data.tasks [images]
trainer.max_steps 2; trainer.accumulate_grad_batches 2; trainer.gradient_clip_val 0.000001
trainer.gradient_clip_algorithm value --trainer.gradient_clip_val=0.001; trainer.val_check_interval 1
trainer.limit_train_batches 1; trainer.limit_val_batches 0; trainer.limit_test_batches 0; trainer.overfit_batches 1
trainer.log_every_n_steps 2; trainer.precision bf16-true; trainer.fast_dev_run true; panels.examples 1
trainer.check_val_every_n_epoch 2 --trainer.limit_train_batches=1; trainer.max_epochs 1 --trainer.limit_train_batches=1
""")
UNUSED = table("""
model.stem_depth 2 --model.stem=patch; model.stem_full_resolution true --model.stem=patch
model.optimizer.muon_lr 0.1; model.optimizer.decay 0.5; model.optimizer.pretrained_lr 0.1
model.core.attention.layers [0]; model.core.attention.kinds [encoder]; model.core.attention.args {"a":1}
data.decimal comma; data.quoting false
data.sheet Sheet1; data.encoding latin-1; data.max_test 5; data.label_column kind; data.crop_originals false
data.image_column file; data.validation_fraction 0.4 --data.max_held_out=9; wandb.project mine
checkpoint.patience 2 --trainer.limit_val_batches=0; checkpoint.every_minutes 1 --trainer.enable_checkpointing=false
trainer.limit_val_batches 2 --trainer.overfit_batches=1; trainer.limit_predict_batches 2; trainer.model_registry mine
trainer.gradient_clip_algorithm value --trainer.gradient_clip_val=0; trainer.enable_autolog_hparams false
checkpoint.solved_at 0.9 --trainer.limit_val_batches=0; checkpoint.plateau_gain 0.1
model.fsdp_reduce_once false; data.augmentation.alternate_flips true --data.augmentation.flip=false
""")
FOR_FILES = {"data.validation_fraction", "data.test_fraction", "data.max_held_out", "data.max_train"}
"""A probe refuses them."""
LEFT_TO_LIGHTNING = table("""
min_epochs 2; min_steps 2; num_sanity_val_steps 1; reload_dataloaders_every_n_epochs 1; detect_anomaly true
inference_mode false; benchmark true; deterministic warn; sync_batchnorm true; profiler simple; barebones true
default_root_dir elsewhere; enable_model_summary true
""")


def plain(key):
    """A joint run's key as its own task spells it."""
    return re.sub(r"^(model|data)\.(translation|documents|images)\.", r"\1.", key)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_changing_a_setting_changes_the_run(configs, tmp_path, task):
    outcomes = {}

    def outcome(*flags):
        if flags not in outcomes:
            run = tmp_path / str(len(outcomes))
            steps = 12 if task == "joint" else 3  # Each of a joint run's tasks needs a turn.
            triptych("train", "-c", configs[task], f"--trainer.max_steps={steps}", *flags, "--run_dir", run)
            outcomes[flags] = logged(run), results(run)["data"], results(run).get("signatures")
        return outcomes[flags]

    ignored = []
    for key in default_settings(find_task(task)):
        if plain(key) in CHANGES_THE_RUN and not (task == "probes" and key in FOR_FILES):
            value, *needs = CHANGES_THE_RUN[plain(key)]
            if key != plain(key):
                needs = [re.sub(r"^--(model|data)", rf"--\1.{key.split('.')[1]}", flag) for flag in needs]
            if outcome(*needs) == outcome(*needs, f"--{key}={value}"):
                ignored.append(key)
    assert ignored == []


@pytest.mark.slow
def test_a_setting_without_effect_is_found(configs, tmp_path):
    layers = [read_config(configs["images"])]
    data = parse_config(layers).build_data()
    assert unused_settings(parse_config(layers), data) == {}
    for key, (value, *needs) in UNUSED.items():
        found = unused_settings(parse_config(layers, [*needs, f"--{key}={value}"]), data)
        assert any(name.startswith(key) for name in found), key
    (tmp_path / "mine.py").write_text("from torch.nn import Identity as Mine")
    pinned = [f"--model.core.attention.source={tmp_path / 'mine.py'}:Mine", "--model.core.attention.sha256=abc"]
    assert list(unused_settings(parse_config(layers, pinned), data)) == ["model.core.attention.sha256"]


def test_target_column_chooses_the_target(configs, tmp_path):
    path = tiny.write_table(tmp_path / "a.tsv", [(*pair, "drittens") for pair in tiny.pairs()], None, delimiter="\t")
    flags = [f"--data.path={path}", "--data.header=false", "--data.target_column=3"]
    reader = parse_config([read_config(configs["translation"])], flags).build_data().reader()
    assert {example.target for example in reader.read("train")} == {"drittens"}


def test_the_other_trainer_settings_reach_lightning(configs):
    from triptych.runs.trainer import build_trainer

    flags = [f"--trainer.{name}={value}" for name, (value,) in LEFT_TO_LIGHTNING.items()]
    config = parse_config([read_config(configs["documents"])], [*flags, "--trainer.plugins=TorchSyncBatchNorm"])
    with mock.patch("triptych.runs.trainer.Trainer") as trainer:
        build_trainer(config.trainer)
    given = trainer.call_args.kwargs
    assert {name: given[name] for name in LEFT_TO_LIGHTNING} == {
        name: yaml.safe_load(value) for name, (value,) in LEFT_TO_LIGHTNING.items()
    }
    assert type(given["plugins"][0]).__name__ == "TorchSyncBatchNorm"
    with pytest.raises(ValueError, match="abacus"):
        build_trainer(parse_config([read_config(configs["documents"])], ["--trainer.accelerator=abacus"]).trainer)
    with pytest.raises(ValueError, match="use_distributed_sampler cannot be on"):
        build_trainer(config.trainer | {"use_distributed_sampler": True})
    with pytest.raises(ValueError, match="num_nodes"):
        build_trainer(config.trainer | {"num_nodes": 0})


def test_wandbs_settings_reach_it(tmp_path):
    from triptych.runs.loggers import WandbConfig, open_wandb
    from triptych.storage.run_folder import RunFolder

    named = {"project": "p", "entity": "e", "name": "n", "group": "g", "tags": ["t"]}
    with mock.patch("wandb.init") as init:
        open_wandb(WandbConfig(mode="offline", log_model=True, **named), RunFolder(tmp_path), {}).finish(0)
    assert named.items() <= init.call_args.kwargs.items()
    init.return_value.log_artifact.assert_called_once()


def test_a_flag_is_refused_a_config_is_warned_of_and_a_preset_is_free_to_change(configs, tmp_path):
    command = ("data", "-c", configs["documents"])
    assert "muon_lr has no effect" in triptych(*command, "--model.optimizer.muon_lr", 0.1, check=False).error
    assert "no effect" not in triptych(*command, "--model.optimizer.decay", 0.3, "--data.encoding", "utf-8").err
    (tmp_path / "mine.yaml").write_text("model: {optimizer: {muon_lr: 0.1}}")
    assert "warning: model.optimizer.muon_lr has no effect" in triptych(*command, "-c", tmp_path / "mine.yaml").err
    flags = ["--model.optimizer.name=adamw", "--model.stem=patch", "--model.optimizer.schedule=cosine"]
    config = parse_config([read_config(find_config("fashion-mnist.yaml"))], flags)
    assert unused_settings(config, config.build_data()) == {}


def test_settings_for_splits_that_the_data_has_are_warned_of(configs, tmp_path):
    for split in ("train", "val", "test"):
        tiny.write_table(tmp_path / f"{split}.csv", tiny.documents())
    flags = {"validation_fraction": 0.2, "test_fraction": 0.2, "max_held_out": 9, "split_seed": 1}
    given = [f"--data.documents.{name}={value}" for name, value in flags.items()]
    given += [f"--data.documents.path={tmp_path}", "--data.tasks=[documents]", "--model.images.registers=1"]
    warned = re.findall(r"(\S+) has no effect", triptych("data", "-c", configs["joint"], *given).err)
    assert {*(f"data.documents.{name}" for name in flags), "model.images.registers"} <= set(warned)


@pytest.mark.parametrize("command", ["attend", "export", "deletion", "heads", "patch", "lens"])
def test_task_trust_code_and_device_reach_the_loading_of_the_model(command, trained, tmp_path):
    own = {"attend": ["text", "-o", tmp_path / "a.html"], "export": [tmp_path / "out"]}
    own = (own | {"patch": ["a", "b"], "lens": ["a"]}).get(command, [])
    model = shutil.copytree(trained("documents") / "model", tmp_path / "model")
    assert "and not of images" in refusal(command, model, *own, "--task=images")
    if command != "export":
        assert "'abacus' is not available" in refusal(command, model, *own, "--device=abacus")
    stored = json.loads((model / "config.json").read_bytes())
    stored["model"]["core"]["attention"]["source"] = "gone_module.Step"
    (model / "config.json").write_text(json.dumps(stored))
    assert "add --trust_code" in refusal(command, model, *own)
    assert "add --trust_code" not in refusal(command, model, *own, "--trust_code")


@pytest.mark.parametrize("command", ["deletion", "heads"])
def test_a_diagnostic_takes_its_data_examples_and_picture(trained, tmp_path, command):
    path = tiny.write_table(tmp_path / "new.csv", tiny.documents(9))
    flags = ("--data.path", path, "--examples", 4, "--picture", tmp_path / "a.svg", "--json")
    (report,) = triptych(command, trained("documents"), *flags).objects
    assert (report["data"]["path"], report["data"]["examples"]) == (str(path), 4)
    assert "<svg" in (tmp_path / "a.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "layer",
    [
        {"model.core.mixer_args.max_beta": 1e-05, "model.core.mixer_args.name": "2"},
        {"model": {"core": {"mixer_args.max_beta": 1e-05, "mixer_args.name": "2"}}},
    ],
)
def test_a_config_may_set_one_entry_of_a_dict_by_its_dotted_key(layer):
    first = {"task": "language_model", "data.path": "a.txt", "model": {"core": {"mixer_args": {"convolution": 0}}}}
    nested = {"model": {"core": {"mixer_args": {"convolution": 0, "max_beta": 1e-05, "name": "2"}}}}
    assert parse_config([first, layer]).core.mixer_args == parse_config([first, nested]).core.mixer_args
