"""A merged adapter is held against PEFT, which runs it unmerged."""

import shutil

import peft
import pytest
import torch
import transformers as hf

import triptych
from tests.support import parity
from tests.support.commands import refusal
from tests.support.published import edit_config, reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = torch.tensor([[5, 6, 7, 8, 9]])


def adapt(base, folder, **options):
    """Saves an adapter, all of whose trained weights have moved, and returns the model with it."""
    tuned = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options)).eval()
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    tuned.save_pretrained(folder)
    return tuned


def assert_same_logits(folder, tuned):
    network = triptych.load(folder).network
    if tuned.main_input_name == "pixel_values":
        pixels = torch.rand(1, 3, 12, 12)
        merged = tuned.merge_and_unload()
        merged.save_pretrained(other := shutil.copytree(tuned.name_or_path, folder.with_name("merged")))
        parity.agree(network(pixels), triptych.load(other).network(pixels))
    elif tuned.config.is_encoder_decoder:
        parity.agree(network(IDS, IDS), tuned(input_ids=IDS, decoder_input_ids=IDS).logits)
    else:
        parity.agree(network(IDS), tuned(input_ids=IDS).logits)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bert", {"task_type": "SEQ_CLS", "use_rslora": True, "bias": "all"}),
        ("bert", {"target_modules": ["query", "word_embeddings"], "modules_to_save": ["pooler"], "use_dora": True}),
        ("distilbert", {"task_type": "SEQ_CLS", "target_modules": ["q_lin"], "lora_bias": True}),
        ("modernbert", {"task_type": "SEQ_CLS", "target_modules": ["Wqkv", "Wo"], "layers_to_transform": [1]}),
        ("gpt2", {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}),
        ("gpt2", {"target_modules": ["c_proj", "wte"], "fan_in_fan_out": True, "use_dora": True}),
        ("llama", {"rank_pattern": {"1.self_attn.q_proj": 2}, "alpha_pattern": {r"^model.layers.0.*v_proj": 20}}),
        ("llama3", {"modules_to_save": ["embed_tokens"]}),
        ("llama3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama3", {"target_modules": ["lm_head", "up_proj"]}),
        ("llama3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama3", {"trainable_token_indices": [6, 8]}),
        ("t5", {"task_type": "SEQ_2_SEQ_LM"}),
        ("marian", {"target_modules": ["q_proj", "fc2"]}),
        ("vit", {"target_modules": "all-linear", "modules_to_save": ["classifier"]}),
        ("dinov2", {"target_modules": "all-linear", "modules_to_save": ["classifier"]}),
    ],
)
def test_an_adapter_that_names_its_base_is_merged(published, tmp_path, name, options):
    tuned = adapt(reference(published(name)), tmp_path / "adapter", **options)
    assert_same_logits(tmp_path / "adapter", tuned)


def test_an_adapter_beside_its_base_is_merged(published, tmp_path):
    folder = shutil.copytree(published("roberta"), tmp_path / "model")
    tuned = adapt(reference(folder), folder, task_type="SEQ_CLS")
    edit_config(folder, "adapter_config.json", base_model_name_or_path="somewhere/else")
    assert_same_logits(folder, tuned)


@pytest.mark.parametrize("name", ["bert-mlm", "roberta-mlm", "distilbert-mlm"])
def test_an_adapter_brings_a_head_to_a_base_that_has_none(published, tmp_path, name):
    base = hf.AutoModelForSequenceClassification.from_pretrained(published(name), num_labels=5)
    assert_same_logits(tmp_path, adapt(base, tmp_path, task_type="SEQ_CLS", target_modules="all-linear"))


def test_an_adapter_brings_its_own_tokenizer_and_a_longer_table(published, tmp_path):
    tokenizer, base = hf.AutoTokenizer.from_pretrained(published("llama3")), reference(published("llama3"))
    tokenizer.add_tokens(["<turn>"])
    tokenizer.save_pretrained(tmp_path)
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    assert_same_logits(tmp_path, adapt(base, tmp_path, task_type="CAUSAL_LM"))
    assert triptych.load(tmp_path).encode(["<turn>"]) == [[len(tokenizer) - 1]]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"base_model_name_or_path": None}, "name its base"),
        ({"base_model_name_or_path": "/no/such/model"}, "whose base cannot be opened"),
    ],
)
def test_an_adapter_that_cannot_be_followed_is_refused_by_name(published, tmp_path, options, named):
    adapt(reference(published("llama")), tmp_path, task_type="CAUSAL_LM")
    edit_config(tmp_path, "adapter_config.json", **options)
    assert named in refusal("predict", tmp_path, stdin="rain")
