import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import triptych
from tests.support import tiny
from tests.support.published import reference
from triptych.core import CoreConfig, Stack, Visibility, attend, capture_attention
from triptych.core.capture import record_attention
from triptych.data.tokenizer import Tokenizer
from triptych.inspection import attention as inspecting
from triptych.models.subjects import Labels
from triptych.registry import find_task
from triptych.tasks.images.config import VisionTransformerConfig
from triptych.tasks.images.model import VisionTransformer
from triptych.tasks.images.predictor import ImagePredictor

TEXT = "rainy bread, and cheese"


class Silent(nn.Module):
    """Gives no weights."""

    def __init__(self, after=lambda x: x):
        super().__init__()
        self.after = after

    def forward(self, query, key, value, visibility):
        return self.after(attend(query, key, value, visibility)[0])


def test_capture_keeps_chosen_layers_and_changes_no_bit():
    stack, x = tiny.scrambled(Stack(CoreConfig(width=8, heads=2, layers=3, backend="fused"))), torch.randn(2, 5, 8)
    with capture_attention(stack, layers=[1]) as captured:
        y = stack(x)
    assert torch.equal(stack(x), y)
    assert {name: len(calls) for name, calls in captured.items()} == {"blocks.1.self_attention.sublayer": 1}


def test_weights_are_recovered_from_an_attention_that_gives_none():
    stack, x = tiny.scrambled(Stack(CoreConfig(width=8, heads=2, layers=1, positions="alibi"))), torch.randn(2, 7, 8)

    def captured():
        with capture_attention(stack) as weights:
            stack(x, Visibility(causal=True))
        return weights

    expected, layer = captured(), stack.blocks[0].self_attention.sublayer
    layer.step = Silent()
    assert_close(captured(), expected)
    layer.step = Silent(torch.sin)
    with pytest.raises(triptych.InputError, match="no weighted sum"):
        captured()


def test_rollout_and_relevance_match_their_papers_on_transformers_own_gradients(published):
    model, theirs = triptych.load(published("bert")), reference(published("bert"))
    model.network.encoder.requires_grad_(False)
    model.network.embedding.requires_grad_(False)
    found = triptych.attend(model, TEXT, layers=[0]).attention
    output = theirs(model.description.batch(model.encode([TEXT])), output_attentions=True)
    gradients = torch.autograd.grad(output.logits.max() - output.logits.mean(), output.attentions)
    eye = rolled = relevant = torch.eye(len(found.map().keys))
    for weights, gradient in zip(output.attentions, gradients, strict=True):
        rolled = (0.5 * weights[0].mean(0) + 0.5 * eye) @ rolled
        relevant = relevant + (weights * gradient)[0].clamp(min=0).mean(0) @ relevant
    expected = {
        "attention": output.attentions[-1][0, :, 0].mean(0),
        "rollout": rolled[0],
        "relevance": (relevant - eye)[0] / (relevant - eye)[0].sum(),
    }
    assert_close(found.attributions, expected, atol=1e-5, rtol=0)
    assert_close(found.map().weights, output.attentions[0], atol=1e-5, rtol=0)
    entropy = torch.distributions.Categorical(output.attentions[1]).entropy().mean()
    assert found.entropies["encoder.1"] == pytest.approx(entropy.item(), abs=1e-5)


@pytest.mark.parametrize("pooling", ["cls", "mean", "attention"])
def test_every_pooling_of_a_vit_is_attributed(pooling):
    config = VisionTransformerConfig(
        core=CoreConfig(width=8, heads=2, layers=2), registers=2, pooling=pooling, patch_size=4
    )
    model = ImagePredictor(
        find_task("images"), tiny.scrambled(VisionTransformer(config, tiny.IMAGES)), config, tiny.IMAGES
    )
    found = triptych.attend(model, tiny.picture("red")).attention
    assert found.map().keys.texts == [*["[CLS]"] * (pooling == "cls"), "[R0]", "[R1]", "0,0", "0,1", "1,0", "1,1"]
    assert [float(shares.sum()) for shares in found.attributions.values()] == pytest.approx([1, 1, 1], abs=1e-5)


def test_words_sum_what_their_pieces_get_and_average_what_they_give(published):
    view = triptych.attend(triptych.load(published("bert")), TEXT.title())
    pieces, words = view.attention.map(), view.by_word().attention.map()
    assert pieces.keys.texts == ["[CLS]", "Rain", "y", "Bread", ",<unk>", "And", "Cheese", "[SEP]"]
    assert words.keys.texts == ["[CLS]", "Rainy", "Bread", ",<unk>", "And", "Cheese", "[SEP]"]
    assert_close(words.weights[..., 1, 1], pieces.weights[..., 1:3, 1:3].sum(-1).mean(-1))
    assert_close(words.weights.sum(-1), torch.ones(2, 3, 7))


@pytest.mark.parametrize("keep_layout", [True, False])
def test_byte_level_tokens_read_as_text(keep_layout):
    tokenizer, text = Tokenizer.train(["a b"], 260, keep_layout=keep_layout), "für 日本 $5 😀"
    ids, spans = tokenizer.encode_with_spans(text)
    for labels in (Labels.from_spans(text, spans), Labels.from_ids(tokenizer, ids)):
        assert len(labels) == len(ids)
        assert set("".join(labels.texts)) <= set(f"{text}␣")
        assert labels.words()[0].texts == ["für", "日", "本", "$", "5", "😀"]


@pytest.mark.parametrize("name", ["bytes", "gpt2", "bert"])
def test_an_apostrophe_or_a_decimal_point_does_not_end_a_word(published, name):
    text = "wouldn't 'rain' isn\u2019t 3.5 1,000, end.Then"
    if name == "bytes":
        labels = Labels.from_spans(text, Tokenizer.train(["a b"], 260).encode_with_spans(text)[1])
    else:
        labels = triptych.load(published(name)).subject(text).axes["decoder" if name == "gpt2" else "encoder"][0]
    words = [label.shown.replace("<unk>", "") for label in labels.words()[0].items if not label.is_control]
    assert words == ["wouldn't", "'", "rain", "'", "isn\u2019t", "3.5", "1,000", ",", "end", ".", "Then"]


def test_a_translators_rows_are_the_tokens_that_it_writes(trained):
    model = triptych.load(trained("translation"))
    found = triptych.attend(model, "one two three").attention
    assert found.prediction == model(["one two three"])[0]["translation"]
    assert found.map("cross").queries.texts == [*found.prediction.split(), "</s>"]
    assert found.map("cross").keys.texts == found.map("encoder").keys.texts == ["one", "two", "three", "</s>"]
    assert found.map("decoder").weights.triu(1).sum() == 0
    assert found.entropies["encoder.0"] <= math.log(4)


def test_too_many_weights_are_refused_before_they_are_made(published, monkeypatch):
    model = triptych.load(published("bert"))
    monkeypatch.setattr(inspecting, "MAX_WEIGHTS", 3 * 8 * 8)
    assert triptych.attend(model, TEXT, layers=[1]).weights().shape == (1, 3, 8, 8)
    with pytest.raises(triptych.InputError, match="keep fewer layers"):
        triptych.attend(model, TEXT)


def test_marks_that_a_tokenizer_drops_stay_with_their_word(published):
    found = triptych.attend(triptych.load(published("bert")), "re\u0301sume\u0301 नमस्ते दुनिया").by_word().attention
    assert found.map().keys.texts[1:-1] == ["re\u0301sume\u0301", "नमस्ते<unk>", "दुनिया<unk>"]


def test_a_recurrent_mixers_weights_keep_their_signs_in_every_view(published):
    model = triptych.load(published("gpt2"))
    model.network.decoder = tiny.scrambled(Stack(CoreConfig(width=24, heads=3, layers=1, mixer="delta"), decoder=True))
    with record_attention(model.network) as calls:
        model.network(*model.subject(TEXT).inputs)
    (call,), view = calls, triptych.attend(model, TEXT)
    # The delta rule in closed form: each write is corrected by the keys before it.
    query, key, beta = call.query[0], call.key[0], call.gates[1][0]
    corrections = torch.eye(key.shape[1]) + (beta * key @ key.mT).tril(-1)
    expected = ((query @ key.mT).tril() @ corrections.inverse() * beta.mT).detach()
    assert_close(view.weights()[0], expected, atol=1e-5, rtol=0)
    shares = expected / expected.abs().sum(-1, keepdim=True)
    for image in (view.heatmap(head=1).axes[0].images[0], view.grid().axes[1].images[0]):
        assert_close(torch.tensor(image.get_array().data), shares[1], atol=1e-4, rtol=0)
        assert image.get_clim()[0] == -image.get_clim()[1] < 0


def test_a_joined_emoji_is_one_character_and_what_has_no_shape_is_named():
    tokenizer, family = Tokenizer.train(["a b"], 260), "👨\u200d👩\u200d👧"
    text = f"{family}🇩🇪 a\u200b\tb\r\n"
    labels = Labels.from_spans(text, tokenizer.encode_with_spans(text)[1])
    assert labels.words()[0].texts == [family, "🇩🇪", "a", "<U+200B>", "⇥", "b", "↵", "↵"]


def test_an_unknown_token_a_prefix_and_a_cut_are_shown_as_such(published):
    model = triptych.load(published("t5"))
    found = triptych.attend(model, "one 日 two", target="eins 本").attention.by_word()
    keys = found.map().keys
    assert [label.shown for label in keys.items if not label.is_control] == ["one", "日<unk>", "two"]
    assert found.map().queries.texts == ["eins", "本<unk>", "</s>"]
    assert (found.prediction, found.cut) == ("eins 本<unk>", "")
    written = Labels.from_ids(model.tokenizer, model.tokenizer.encode(["eins 本s zwei"])[0])
    assert written.words()[0].texts == ["eins", "<unk>s", "zwei"]
    for name, kept in {"bert": "reads 38 of its", "gpt2": "reads its last 48"}.items():
        assert kept in triptych.attend(triptych.load(published(name)), "rain and snow " * 400).attention.cut


def test_a_line_break_is_named_as_the_next_token(published):
    model = triptych.load(published("gpt2"))
    (line_break,) = model.tokenizer.encode(["\n"])[0]
    model.network.decoder.norm.weight.data.zero_()
    model.network.decoder.norm.bias.data = model.network.output_table.data[line_break].mul_(10).clone()
    assert triptych.attend(model, TEXT).attention.prediction.startswith("… [↵]")
