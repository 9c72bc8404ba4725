"""Marian, BERT, Llama and timm's ViT in the shapes of Triptych's, with the same loss, clipping and optimiser."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed.job import WARM_UP, Job
from benchmarks.speed.loop import Batch, Loop, train
from benchmarks.speed.machine import precisions, survey
from benchmarks.speed.marian import START, marian_config
from triptych._support.allocator import keep_all_freed_memory
from triptych._support.hardware import tf32
from triptych.core.attention import without_cudnn

_SMOOTHING, _RATE = 0.1, 1e-4

Peer = tuple[nn.Module, Callable[[Batch], Tensor]]


def _marian(shape: dict[str, Any], attention: str | None) -> Peer:
    from transformers import MarianMTModel

    model = MarianMTModel(marian_config(shape, attn_implementation=attention))

    def loss(batch: Batch) -> Tensor:
        source = batch["source"]
        logits = model(source, attention_mask=source != 0, decoder_input_ids=batch["target"], use_cache=False).logits
        expected = batch["expected"].flatten()
        return F.cross_entropy(logits.flatten(0, 1), expected, ignore_index=0, label_smoothing=_SMOOTHING)

    return model, loss


def _bert(shape: dict[str, Any], attention: str | None) -> Peer:
    from transformers import BertConfig, BertForSequenceClassification

    if "pretrained" in shape:
        return _pretrained_bert(shape, attention)
    config = BertConfig(
        vocab_size=shape["vocabulary"],
        hidden_size=shape["width"],
        num_hidden_layers=shape["layers"],
        num_attention_heads=shape["heads"],
        intermediate_size=shape["feedforward"],
        max_position_embeddings=shape["max_length"] + 1,
        type_vocab_size=1,
        hidden_dropout_prob=shape["dropout"],
        attention_probs_dropout_prob=0.0,
        num_labels=shape["classes"],
        attn_implementation=attention,
    )
    model = BertForSequenceClassification(config)
    return model, lambda batch: _class_loss(model, F.pad(batch["inputs"], (1, 0), value=START), batch["targets"])


def _pretrained_bert(shape: dict[str, Any], attention: str | None) -> Peer:
    from transformers import BertForSequenceClassification

    model = BertForSequenceClassification.from_pretrained(
        shape["pretrained"],
        hidden_dropout_prob=shape["dropout"],
        attention_probs_dropout_prob=0.0,
        num_labels=shape["classes"],
        attn_implementation=attention,
    )
    return model, lambda batch: _class_loss(model, batch["inputs"], batch["targets"])


def _class_loss(model: nn.Module, tokens: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model(tokens, attention_mask=tokens != 0).logits, targets, label_smoothing=_SMOOTHING)


def _llama(shape: dict[str, Any], attention: str | None) -> Peer:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=shape["vocabulary"],
        hidden_size=shape["width"],
        num_hidden_layers=shape["layers"],
        num_attention_heads=shape["heads"],
        intermediate_size=shape["feedforward"],
        max_position_embeddings=shape["max_length"],
        tie_word_embeddings=True,
        attn_implementation=attention,
    )
    model = LlamaForCausalLM(config)

    def loss(batch: Batch) -> Tensor:
        logits = model(batch["inputs"], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())

    return model, loss


def _timm(shape: dict[str, Any], attention: str | None) -> Peer:
    import timm

    if attention:
        timm.layers.set_fused_attn(attention == "sdpa")
    model = timm.models.VisionTransformer(
        img_size=shape["size"],
        patch_size=shape["patch"],
        in_chans=shape["channels"],
        num_classes=shape["classes"],
        embed_dim=shape["width"],
        depth=shape["layers"],
        num_heads=shape["heads"],
        mlp_ratio=shape["feedforward"] / shape["width"],
        no_embed_class=True,
    )
    return model, lambda batch: F.cross_entropy(model(batch["inputs"]), batch["targets"], label_smoothing=_SMOOTHING)


PEERS = {"translation": _marian, "documents": _bert, "images": _timm, "language_model": _llama}


def _peer(job: Job, attention: str | None = None) -> Peer:
    shape = json.loads((job.folder / "shape.json").read_bytes())
    model, loss = PEERS[shape["task"]](shape, attention)
    return model.to(job.device), loss


def tuned(job: Job, attention: str, precision: str, *, compiled: bool = False) -> Loop:
    """The peer gets Triptych's setting of the allocator and, on a GPU, its TF32 and its choice of kernels."""
    model, loss = _peer(job, attention)
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, fused=True)
    keep_all_freed_memory()
    if compiled:
        loss = _compiled(loss)

    def loop(batches: list[Batch], warm_up: int) -> dict[str, Any]:
        with ExitStack() as settings:
            if job.device == "cuda":
                settings.enter_context(tf32(True))
                if job.name != "vit_training":
                    settings.enter_context(without_cudnn())
            return train(model, loss, optimizer, batches, job.device, precision, warm_up)

    return loop


def _compiled(loss: Callable[[Batch], Tensor]) -> Callable[[Batch], Tensor]:
    """With the loss inside the graph. A batch's counts stay out of it, since each new number could be a new graph."""
    graph = torch.compile(loss)
    return lambda batch: graph({name: value for name, value in batch.items() if isinstance(value, Tensor)})


def find_best(job: Job) -> dict[str, Any]:
    batches, among = torch.load(job.folder / "planned.pt")[: 30 if job.device == "cuda" else 6], precisions(job.device)
    return survey(job.device, lambda *choice: tuned(job, *choice)(batches, 2)["seconds"], among, among[-1])


def best(job: Job) -> dict[str, Any]:
    """On Triptych's own batches, made beforehand: sorted by length, and with nothing left to load."""
    return tuned(job, **job.best)(torch.load(job.folder / "planned.pt"), WARM_UP)


def documented(job: Job) -> dict[str, Any]:
    """Defaults throughout: fp32, examples in random order padded to the longest, and images changed one by one."""
    (model, loss), batches = _peer(job), torch.load(job.folder / "shuffled.pt")
    batches = batches[: 1 + len(batches) // 3]  # Their steps are alike, and slow.
    loaded = _transformed(batches) if job.name == "vit_training" else batches
    return train(model, loss, torch.optim.AdamW(model.parameters(), _RATE), loaded, job.device, warm_up=1)


def _transformed(batches: list[Batch]) -> Iterator[Batch]:
    from torchvision import transforms as T

    crop = T.RandomCrop(batches[0]["inputs"].shape[-1], padding=2)
    transform = T.Compose([T.ToPILImage(), crop, T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(0.5, 0.5)])
    for batch in batches:
        yield batch | {"inputs": torch.stack([transform(image) for image in batch["inputs"]])}
