"""Tiny random models of transformers, saved as they are published."""

import io
import json
from functools import partial

import sentencepiece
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
_LLAMA = {**_BERT, "num_key_value_heads": 1, "max_position_embeddings": 48, "bos_token_id": 0, "eos_token_id": 0}
_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_STRETCHED = {"original_max_position_embeddings": 16, "rope_theta": 20.0}
_ROBERTA = {**_BERT, "max_position_embeddings": 42, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
_MODERNBERT = {
    **_BERT,
    **{"num_hidden_layers": 4, "local_attention": 4, "max_position_embeddings": 40, "local_rope_theta": 30.0},
    **{"pad_token_id": 0, "cls_token_id": 2, "bos_token_id": 2, "sep_token_id": 3, "eos_token_id": 3},
}
_DINOV2 = {"hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 2, "image_size": 20, "patch_size": 4}
_MARIAN = {
    **{"d_model": 24, "encoder_layers": 2, "decoder_layers": 3, "activation_function": "swish"},
    **{f"{stack}_attention_heads": 3 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 40 for stack in ("encoder", "decoder")},
    **{"scale_embedding": True, "max_position_embeddings": 200},
}
MODELS = {
    "roberta": ("RobertaForSequenceClassification", {**_ROBERTA, **_TOPICS}),
    "roberta-mlm": ("RobertaForMaskedLM", _ROBERTA),
    "xlm-roberta": ("XLMRobertaForSequenceClassification", {**_ROBERTA, **_TOPICS}),
    "modernbert": ("ModernBertForSequenceClassification", {**_MODERNBERT, **_TOPICS}),
    "modernbert-mlm": ("ModernBertForMaskedLM", {**_MODERNBERT, "classifier_pooling": "mean"}),
    "llama": ("LlamaForCausalLM", {**_LLAMA, "bos_token_id": 1, "eos_token_id": 2}),
    "llama3": (
        "LlamaForCausalLM",
        {**_LLAMA, "tie_word_embeddings": True, "rope_parameters": _LLAMA3_ROPE | _STRETCHED},
    ),
    "qwen2": ("Qwen2ForCausalLM", {**_LLAMA, "rope_parameters": {"rope_type": "yarn", "factor": 3.0} | _STRETCHED}),
    "qwen3": ("Qwen3ForCausalLM", {**_LLAMA, "head_dim": 12}),
    "umt5": ("UMT5ForConditionalGeneration", _T5),
    "marian": ("MarianMTModel", _MARIAN),
    "dinov2": ("Dinov2ForImageClassification", {**_DINOV2, "num_labels": 7}),
    "dinov2-gated": ("Dinov2Model", {**_DINOV2, "use_swiglu_ffn": True}),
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
    elif name.startswith("dinov2"):
        hf.BitImageProcessorPil(size={"shortest_edge": 15}, crop_size={"height": 12, "width": 12}).save_pretrained(
            folder
        )
    elif name == "marian":
        pad = _write_pieces(folder) - 1
        options = options | {"vocab_size": pad + 1, "pad_token_id": pad, "decoder_start_token_id": pad}
    else:
        # T5's table has more rows than its tokenizer has pieces.
        options = options | {"vocab_size": _write_tokenizer(name, folder) + 3 * ("t5" in name)}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = tiny.scrambled(kind(kind.config_class(**options)), 0.2)
        if name == "marian":  # As OPUS-MT's models have it.
            model.final_logits_bias.normal_()[0, pad] = 3
            model.generation_config.update(bad_words_ids=[[pad]], num_beams=4, max_length=30, renormalize_logits=True)
        model.save_pretrained(folder)
    return folder


def reference(folder):
    kind = getattr(hf, json.loads((folder / "config.json").read_bytes())["architectures"][0])
    return kind.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()


def edit_config(folder, file="config.json", **options):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_bytes()) | options))


def _write_pieces(folder):
    """A real SentencePiece model for each language, and one vocabulary that lacks a few of their pieces."""
    pieces = []
    for side, file in enumerate(["source.spm", "target.spm"]):
        texts, model = [pair[side] for pair in tiny.pairs()] + TEXTS[: 20 * (1 - side)], io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=model, vocab_size=45, hard_vocab_limit=False, minloglevel=2
        )
        (folder / file).write_bytes(model.getvalue())
        trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        pieces += map(trained.id_to_piece, range(3, len(trained) - 1))
    vocabulary = ["</s>", "<unk>", ">>deu<<", *sorted(set(pieces)), "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({piece: number for number, piece in enumerate(vocabulary)}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"source_lang": "en", "target_lang": "de"}))
    return len(vocabulary)


def _by_class(name):
    """The tokenizer of transformers' own class, with a vocabulary for TEXTS."""
    control = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if name == "xlm-roberta":
        pieces = sorted({f"▁{word}" for text in TEXTS for word in text.split()} | set("".join(TEXTS).replace(" ", "▁")))
        return hf.XLMRobertaTokenizer([(token, 0.0) for token in control] + [(piece, -5.0) for piece in pieces])
    if name == "llama":
        trained = implementations.SentencePieceBPETokenizer()
        control = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        kind = partial(hf.LlamaTokenizer, add_bos_token=True)
    else:
        trained = implementations.ByteLevelBPETokenizer()
        chat = ["<|endoftext|>", "<|im_end|>"]
        kind = hf.RobertaTokenizer if "roberta" in name else partial(hf.Qwen2Tokenizer, extra_special_tokens=chat[1:])
        control = control if "roberta" in name else chat
    trained.train_from_iterator(TEXTS, 360, special_tokens=control, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    return kind(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))


def _write_tokenizer(name, folder):
    """BERT's comes as vocab.txt alone, as in many older models."""
    if "roberta" in name or name in ("llama", "qwen2", "qwen3"):
        (tokenizer := _by_class(name)).save_pretrained(folder)
        return len(tokenizer)
    if name.startswith("modernbert"):
        size = _write_tokenizer("bert", folder)
        hf.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
        edit_config(folder, "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
        return size
    if "bert" in name:
        pieces = sorted({piece for text in TEXTS for piece in text.lower().split()})
        letters = [f"{lead}{letter}" for lead in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz"]
        words = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *pieces])
        (folder / "vocab.txt").write_text("\n".join(words), encoding="utf-8")
        return len(words)
    if name in ("gpt2", "llama3"):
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
    if name == "umt5":
        settings = {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if name == "llama3":
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer.get_vocab_size()
