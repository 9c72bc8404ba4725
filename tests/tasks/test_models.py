from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support import tiny
from triptych.core import CoreConfig, Stack
from triptych.nn.tokens import pad
from triptych.tasks.documents.config import DocumentClassifierConfig
from triptych.tasks.documents.model import DocumentClassifier
from triptych.tasks.images.config import VisionTransformerConfig
from triptych.tasks.images.model import VisionTransformer
from triptych.tasks.translation.config import TranslatorConfig
from triptych.tasks.translation.model import Translator, TranslatorStepper
from triptych.training.fine_tuning import freeze

CORE = CoreConfig(width=8, heads=2, layers=2)
SOURCES, TARGETS = [[3, 4, 5, 6, 7], [8, 9]], [[4, 5], [6, 7, 8, 9]]


@pytest.mark.parametrize("positions", ["sinusoidal", "learned"])
def test_a_padded_batch_translates_as_each_sentence_alone(positions):
    model = tiny.scrambled(Translator(TranslatorConfig(core=replace(CORE, positions=positions)), tiny.TRANSLATION))
    together = model(pad(SOURCES), pad(TARGETS))
    for row, (source, target) in enumerate(zip(SOURCES, TARGETS, strict=True)):
        assert_close(together[row, : len(target)], model(pad([source]), pad([target]))[0])


@torch.no_grad()
def test_stepping_with_reordered_rows_matches_full_forward():
    model = tiny.scrambled(Translator(TranslatorConfig(core=CORE), tiny.TRANSLATION))
    source, target = pad(SOURCES), torch.ones(2, 1, dtype=torch.long)
    stepper = TranslatorStepper(model, source)
    # A beam widens, is reordered until the cache has had to grow, and loses the first sentence.
    for chosen in ([[0, 0], [1, 1]], *[[[1, 0], [3, 3]]] * 7, [[3, 2]], [[1]], [[0]], [[0]]):
        assert_close(stepper.step(target[:, -1]), model(source, target)[:, -1].log_softmax(-1), atol=1e-4, rtol=1e-4)
        stepper.select(rows := torch.tensor(chosen))
        source, target = (
            source[rows.flatten()],
            torch.cat([target[rows.flatten()], torch.randint(3, 11, (rows.numel(), 1))], 1),
        )


def test_one_table_serves_source_target_and_output():
    model = Translator(TranslatorConfig(core=CORE), tiny.TRANSLATION)
    assert [name for name, weight in model.named_parameters() if 11 in weight.shape] == ["embedding.tokens.weight"]


def test_a_token_gets_the_vector_of_the_pair_that_it_ends():
    config = DocumentClassifierConfig(core=replace(CORE, positions="rotary"), bigram_buckets=97)
    embedding, tokens = DocumentClassifier(config, tiny.DOCUMENTS).embedding, [3, 4, 3, 4, 5, 4]
    assert_close(embedding(pad([tokens]))[0], 8**0.5 * embedding.tokens.weight[tokens])  # Until it has trained.
    embedding = tiny.scrambled(embedding)
    expected = [
        embedding.tokens.weight[token] + embedding.widen.weight @ embedding.pairs.weight[(last * 1000003 + token) % 97]
        for last, token in pairwise([0, *tokens])
    ]
    assert_close(embedding(pad([tokens]))[0], 8**0.5 * torch.stack(expected))


def test_an_offset_is_the_same_as_adding_one_vector_to_every_row_of_the_table():
    model = DocumentClassifier(DocumentClassifierConfig(core=CORE, embedding_offset=2.0), tiny.DOCUMENTS).eval()
    plain = DocumentClassifier(DocumentClassifierConfig(core=CORE), tiny.DOCUMENTS).eval()
    weights = model.state_dict()
    offset = weights.pop("embedding_offset")
    assert 1 < offset.std() < 4
    plain.load_state_dict(weights)
    plain.embedding.tokens.weight.data += offset / CORE.width**0.5
    assert_close(model(pad(SOURCES)), plain(pad(SOURCES)))
    freeze(model, 0)
    assert not model.embedding_offset.requires_grad


@pytest.mark.parametrize("buckets", [0, 97])
@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_padding_does_not_enter_a_documents_pool(pooling, buckets):
    config = DocumentClassifierConfig(core=CORE, pooling=pooling, bigram_buckets=buckets)
    model = tiny.scrambled(DocumentClassifier(config, tiny.DOCUMENTS))
    documents = [*SOURCES, [5] * tiny.DOCUMENTS.max_length]
    assert_close(model(pad(documents)), torch.cat([model(pad([tokens])) for tokens in documents]))


@pytest.mark.parametrize("positions", ["sinusoidal", "learned"])
def test_a_vit_knows_where_a_patch_is(positions):
    config = VisionTransformerConfig(core=replace(CORE, positions=positions), patch_size=4)
    model, images = tiny.scrambled(VisionTransformer(config, tiny.IMAGES)), torch.randn(2, 3, 8, 8)
    assert not torch.allclose(model(images), model(images.roll(4, dims=2)), atol=1e-4)
    model.embedding.positions.table.data.zero_()
    assert_close(model(images), model(images.roll(4, dims=2)))


@pytest.mark.parametrize("positions", ["rotary", "alibi", "relative", "none"])
def test_relative_positions_reach_a_vit(positions):
    config = VisionTransformerConfig(core=replace(CORE, positions=positions), patch_size=2)
    model, images = tiny.scrambled(VisionTransformer(config, tiny.IMAGES)), torch.randn(2, 3, 8, 8)
    assert torch.allclose(model(images), model(images.roll(2, dims=2)), atol=1e-5) == (positions == "none")


@pytest.mark.parametrize("pooling", ["cls", "mean", "attention"])
def test_a_vit_pools_patches_and_never_registers(pooling):
    config = VisionTransformerConfig(core=CORE, patch_size=4, registers=3, pooling=pooling)
    model, images = tiny.scrambled(VisionTransformer(config, tiny.IMAGES)), torch.randn(2, 3, 8, 8)
    tokens = model.encoder(model.embedding(images))
    assert tokens.shape[1] == (pooling == "cls") + 3 + 4
    patches = tokens[:, -4:]
    expected = tokens[:, 0] if pooling == "cls" else patches.mean(1)
    if pooling == "attention":
        layer = model.pool.attention
        query, key, value = (
            x.unflatten(-1, (2, 4)) for x in (layer.query(model.pool.probe), layer.key(patches), layer.value(patches))
        )
        expected = layer.output((((query * key).sum(-1, keepdim=True) / 2).softmax(1) * value).sum(1).flatten(1))
    assert_close(model.features(images), expected)


@pytest.mark.parametrize(("size", "patch"), [(8, 1), (8, 4), (28, 7), (24, 6)])
def test_a_convolutional_stem_gives_one_token_a_patch_whatever_the_batch(size, patch):
    description = replace(tiny.IMAGES, image=replace(tiny.IMAGES.image, size=size))
    config = VisionTransformerConfig(core=CORE, patch_size=patch, stem="convolutional", pooling="mean")
    embedding, images = VisionTransformer(config, description).embedding, torch.randn(3, 3, size, size)
    assert embedding(images).shape == (3, (size // patch) ** 2, 8)
    assert_close(embedding(images)[:1], embedding(images[:1]))


@pytest.mark.parametrize("full_resolution", [False, True])
def test_a_convolutional_stem_follows_its_formula(full_resolution):
    description = replace(tiny.IMAGES, image=replace(tiny.IMAGES.image, size=12))
    config = VisionTransformerConfig(
        core=replace(CORE, width=32),
        patch_size=6,
        stem="convolutional",
        stem_depth=2,
        stem_full_resolution=full_resolution,
    )
    stem, images = tiny.scrambled(VisionTransformer(config, description).embedding.patches), torch.randn(2, 3, 12, 12)
    convolutions = [layer for layer in stem.modules() if isinstance(layer, nn.Conv2d)]
    assert [layer.out_channels for layer in convolutions] == [8] * full_resolution + [16, 16, 16, 32, 32, 32, 32]
    norms = [layer for layer in stem.modules() if isinstance(layer, nn.GroupNorm)]

    def activate(x):
        norm = norms.pop(0)
        return F.gelu(F.layer_norm(x, x.shape[1:]) * norm.weight[:, None, None] + norm.bias[:, None, None])

    x = activate(convolutions.pop(0)(images)) if full_resolution else images
    for factor in (2, 3):
        x = activate(F.max_pool2d(convolutions.pop(0)(x), factor))
        for _ in range(2):
            x = x + activate(convolutions.pop(0)(x))
    assert_close(stem(images), convolutions.pop()(x), atol=1e-4, rtol=1e-4)


def test_models_can_share_one_encoder():
    encoder = Stack(CORE)
    models = [
        Translator(TranslatorConfig(core=CORE), tiny.TRANSLATION, encoder),
        DocumentClassifier(DocumentClassifierConfig(core=CORE), tiny.DOCUMENTS, encoder),
        VisionTransformer(VisionTransformerConfig(core=CORE), tiny.IMAGES, encoder),
    ]
    assert set.intersection(*(set(model.parameters()) for model in models)) == set(encoder.parameters())


@pytest.mark.parametrize("global_cls", [True, False])
def test_only_a_global_class_token_sees_past_a_window(global_cls):
    config = DocumentClassifierConfig(core=replace(CORE, window=1), pooling="cls", global_cls=global_cls)
    first, second = tiny.scrambled(DocumentClassifier(config, tiny.DOCUMENTS))(pad([[3, 4, 5, 6, 7], [3, 4, 5, 6, 8]]))
    assert torch.allclose(first, second) != global_cls


def test_an_output_bias_is_added_to_the_logits():
    model = tiny.scrambled(Translator(TranslatorConfig(core=CORE, output_bias=True), tiny.TRANSLATION))
    plain = model(pad(SOURCES), pad(TARGETS))
    assert_close(model.output_bias.normal_() + plain, model(pad(SOURCES), pad(TARGETS)))
