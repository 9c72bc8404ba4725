import shutil

import peft
import pytest
import torch
from torch.testing import assert_close

import triptych as api
from tests.support import mishaps, parity
from tests.support.commands import checkpoint, refusal, triptych
from tests.support.published import reference
from triptych.training.module import TaskModule

THEIRS = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
}


def test_training_and_merging_match_peft(configs, published):
    settings = {
        "pretrained": published("qwen2"),
        "core.dropout": 0,
        "lora.rank": 3,
        "lora.alpha": 5,
        "lora.targets": [*THEIRS],
    }
    module, _ = api.build(configs["language_model"], {f"model.{key}": value for key, value in settings.items()})
    adapted = [name.rpartition(".")[2] for name in THEIRS.values()]
    theirs = peft.get_peft_model(
        reference(published("qwen2")), peft.LoraConfig(r=3, lora_alpha=5, target_modules=adapted)
    )
    for layer, block in enumerate(module.network.decoder.blocks):
        for ours, name in THEIRS.items():
            start = getattr(block.self_attention.sublayer, ours).lora.down.state_dict()
            theirs.base_model.model.model.layers[layer].get_submodule(name).lora_A.default.load_state_dict(start)
    ids, counts = torch.randint(100, (4, 9), generator=torch.Generator().manual_seed(0)), []
    before = module.network(ids).detach()
    for model, logits in ((module.network, module.network), (theirs, lambda ids: theirs(ids).logits)):
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        counts.append(sum(map(torch.numel, trained)))
        optimizer = torch.optim.SGD(trained, lr=0.02)
        for _ in range(4):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits(ids)[:, :-1].mT, ids[:, 1:]).backward()
            optimizer.step()
    assert counts[0] == counts[1]
    merged = module.predictor().network
    assert not torch.allclose(merged(ids), before, atol=0.01)
    parity.agree(module.network(ids), theirs(ids).logits)
    parity.agree(merged(ids), theirs.merge_and_unload()(ids).logits)


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("language_model", "llama"),
        pytest.param("documents", "roberta-mlm", marks=pytest.mark.slow),
        pytest.param("images", "dinov2", marks=pytest.mark.slow),
        pytest.param("translation", "marian", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_run_keeps_only_what_trains_and_resumes_exactly_without_its_origin(
    configs, published, tmp_path, monkeypatch, task, name
):
    origin, whole, parts = shutil.copytree(published(name), tmp_path / "origin"), tmp_path / "whole", tmp_path / "parts"
    command = ("-c", configs[task], "--model.pretrained", origin, *mishaps.FLAGS, "--trainer.max_steps=8")
    command += ("--model.lora.rank=2", "--model.lora.dropout=0.2", "--model.optimizer.average_decay=0.5", "--run_dir")
    triptych("train", *command, whole)
    assert mishaps.stop_here(monkeypatch, 3, *command, parts).code == 143
    shutil.rmtree(origin)
    triptych("train", "--resume", parts, "--trust_code")
    mishaps.assert_same_run(parts, whole)
    kept = checkpoint(whole)["state_dict"]
    assert all(".lora." in key or ".head." in key or key.endswith("output_bias") for key in kept)

    model, original = api.load(whole), api.load(published(name)).network.state_dict()
    weights = model.network.state_dict()
    assert not any("lora" in key for key in weights)
    changed = {key for key in original if "blocks." in key and not torch.equal(weights[key], original[key])}
    assert changed in ({key for key in original if "blocks." in key and original[key].ndim == 2}, set())
    assert changed or task != "language_model"
    assert_close(
        TaskModule.load_from_checkpoint(whole / "checkpoints/best.ckpt").predictor().network.state_dict(), weights
    )
    assert "restored" not in triptych("train", "--resume", whole, "--trust_code").err
    shutil.rmtree(whole / "model")
    assert "restored" in triptych("train", "--resume", whole, "--trust_code").err
    assert_close(api.load(whole).network.state_dict(), weights, atol=0, rtol=0)


def test_adapters_are_not_put_on_other_weights(configs, published, tmp_path, monkeypatch):
    origin = shutil.copytree(published("llama"), tmp_path / "origin")
    command = ("-c", configs["language_model"], "--model.pretrained", origin, "--model.lora.rank=2", *mishaps.FLAGS)
    mishaps.stop_here(monkeypatch, 2, *command, "--run_dir", tmp_path / "run")
    (tmp_path / "run/origin/model.safetensors").unlink()
    other = reference(origin)
    other.model.norm.weight.data += 1
    other.save_pretrained(tmp_path / "other")
    shutil.copy(tmp_path / "other/model.safetensors", origin)
    assert "does not fit the weights" in triptych("train", *command, "--run_dir", tmp_path / "run", check=False).err


def test_settings_that_could_not_act_are_refused(configs, published):
    command, origin = ("train", "-c", configs["language_model"]), ("--model.pretrained", published("gpt2"))
    assert "model.lora.rank needs model.pretrained" in refusal(*command, "--model.lora.rank=2")
    assert "needs --model.lora.rank" in refusal(*command, *origin, "--model.lora.alpha=2")
    assert "no layer to adapt" in refusal(*command, *origin, "--model.lora.rank=2", "--model.lora.targets=[]")
