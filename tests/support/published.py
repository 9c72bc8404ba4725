"""Tiny random models of transformers, saved as they are published."""

import json

import tokenizers
import torch
import transformers as hf
from tokenizers import implementations

from tests.support import tiny

TEXTS = (
    [text for text, _ in tiny.documents()]
    + [" ".join(pair) for pair in tiny.pairs()]
    + ["translate English to German:"]
)
_BERT = {"hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 2, "intermediate_size": 40}
_DISTILBERT = {"dim": 24, "n_heads": 3, "n_layers": 2, "hidden_dim": 40}
_T5 = {"d_model": 24, "num_heads": 3, "d_kv": 8, "d_ff": 40, "num_layers": 2, "decoder_start_token_id": 0}
_TASKS = {"translation_en_to_de": {"prefix": "translate English to German: ", "num_beams": 4}}
_TOPICS = {"id2label": dict(enumerate(["weather", "food", "sport"]))}
_VIT = {**_BERT, "image_size": 12, "patch_size": 4}
MODELS = {
    "bert": ("BertForSequenceClassification", {**_BERT, **_TOPICS, "max_position_embeddings": 40}),
    "bert-mlm": ("BertForPreTraining", {**_BERT, "max_position_embeddings": 40}),
    "distilbert": ("DistilBertForSequenceClassification", {**_DISTILBERT, **_TOPICS, "max_position_embeddings": 40}),
    "distilbert-mlm": ("DistilBertForMaskedLM", {**_DISTILBERT, "max_position_embeddings": 40}),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 24, "n_head": 3, "n_layer": 2, "n_positions": 48, "eos_token_id": 0}),
    "t5": ("T5ForConditionalGeneration", {**_T5, "task_specific_params": _TASKS}),
    "flan-t5": (
        "T5ForConditionalGeneration",
        {
            **_T5,
            "d_kv": 6,
            "num_layers": 3,
            "num_decoder_layers": 2,
            "feed_forward_proj": "gated-gelu",
            "tie_word_embeddings": False,
        },
    ),
    "vit": ("ViTForImageClassification", {**_VIT, "num_labels": 7}),
    "vit-base": ("ViTModel", _VIT),
}


def publish(name, folder):
    class_name, options = MODELS[name]
    kind = getattr(hf, class_name)
    folder.mkdir(parents=True, exist_ok=True)
    if name.startswith("vit"):
        hf.ViTImageProcessorPil(size={"height": 12, "width": 12}, image_mean=[0.4, 0.5, 0.6]).save_pretrained(folder)
    else:
        # T5's table has more rows than its tokenizer has pieces.
        options = options | {"vocab_size": _write_tokenizer(name, folder) + 3 * ("t5" in name)}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        tiny.scrambled(kind(kind.config_class(**options)), 0.2).save_pretrained(folder)
    return folder


def reference(folder):
    kind = getattr(hf, json.loads((folder / "config.json").read_bytes())["architectures"][0])
    return kind.from_pretrained(folder, attn_implementation="eager").eval()


def edit_config(folder, file="config.json", **options):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_bytes()) | options))


def _write_tokenizer(name, folder):
    """BERT's comes as vocab.txt alone, as in many older models."""
    if "bert" in name:
        pieces = sorted({piece for text in TEXTS for piece in text.lower().split()})
        letters = [f"{lead}{letter}" for lead in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz"]
        words = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *pieces])
        (folder / "vocab.txt").write_text("\n".join(words), encoding="utf-8")
        return len(words)
    if name == "gpt2":
        tokenizer = implementations.ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(TEXTS, 330, special_tokens=["<|endoftext|>"], show_progress=False)
    else:
        pieces = sorted({f"▁{word}" for text in TEXTS for word in text.split()} | set("".join(TEXTS).replace(" ", "▁")))
        vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((piece, -5.0) for piece in pieces)]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(vocabulary, unk_id=2))
        tokenizer.add_special_tokens(["<pad>", "</s>", "<unk>"])
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            tokenizers.pre_tokenizers.Metaspace(),
            tokenizers.decoders.Metaspace(),
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer.get_vocab_size()
