"""The published weights themselves. They download about 5 GB into the Hugging Face cache."""

from functools import partial

import pytest
import torch
import transformers as hf
from PIL import Image
from sklearn.datasets import load_sample_images

import triptych
from tests.support import hooks, parity
from tests.support.commands import triptych as command
from tests.support.hub import fetched
from tests.support.published import reference

pytestmark = [pytest.mark.slow, pytest.mark.hub]

TEXTS = ["The T in GPT stands for", "What a dull, naïve film: I left after 20 minutes!", "Wonderful"]


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "sentence-transformers/all-MiniLM-L6-v2",
        "distilbert/distilbert-base-uncased",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "answerdotai/ModernBERT-base",
    ],
)
def test_berts(name):
    long = [*TEXTS, "Größe 42, 東京 " + " and then some more words" * 20]
    if "ModernBERT" in name:  # On a long text, fp32's rounding alone moves its attention weights by 1e-4.
        parity.check_documents(fetched(name), TEXTS)
    parity.check_documents(fetched(name), long, torch.float64 if "ModernBERT" in name else torch.float32)


def test_a_cross_encoder_has_the_scores_of_transformers():
    folder, query = fetched("cross-encoder/ms-marco-MiniLM-L6-v2"), "How many people live in Berlin?"
    passages = ["Berlin has 3.7 million inhabitants.", *TEXTS, "It is known for its museums. " * 99]
    batch = hf.AutoTokenizer.from_pretrained(folder)(
        [query] * 5, passages, padding=True, truncation=True, return_tensors="pt"
    )
    expected = hf.AutoModelForSequenceClassification.from_pretrained(folder)(**batch).logits[:, 0].tolist()
    found = command("predict", folder, "--json", stdin="".join(f"{query}\t{text}\n" for text in passages)).objects
    assert [own["value"] for own in found] == pytest.approx(expected, abs=1e-4)


def test_vit():
    folder, photos = fetched("google/vit-base-patch16-224"), load_sample_images().filenames
    parity.check_images(folder, [Image.open(photo) for photo in photos])
    theirs = hf.pipeline(
        "image-classification", folder, image_processor=hf.ViTImageProcessorPil.from_pretrained(folder)
    )
    ((best, *_),), (ours,) = theirs(photos[:1]), command("predict", folder, photos[0], "--json").objects
    assert (ours["label"], ours["probability"]) == (best["label"], pytest.approx(best["score"], abs=1e-4))


def test_dinov2():
    parity.check_images(fetched("facebook/dinov2-small"), list(map(Image.open, load_sample_images().filenames)))


@pytest.mark.parametrize("name", ["openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_language_models(name):
    parity.check_language_model(fetched(name), TEXTS, new_tokens=20)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5(name):
    folder = fetched(name)
    parity.check_translator(folder, TEXTS, ["Das T steht für", "Was für ein Film!", "Wunderbar"])
    expected = hf.AutoTokenizer.from_pretrained(folder)([f"translate English to German: {text}" for text in TEXTS])
    assert [[*ids, 1] for ids in triptych.load(folder).encode(TEXTS)] == expected["input_ids"]


def leading_heads(scores, count):
    return {divmod(place, scores.shape[1]) for place in scores.flatten().topk(count).indices.tolist()}


def test_gpt2s_known_heads_are_found():
    """Olsson et al., 2022, and Wang et al., 2022."""
    folder, prompt = fetched("openai-community/gpt2"), "When Mary and John went to the store, John gave a drink to"
    model, theirs = triptych.load(folder, "cpu"), reference(folder)
    for network in (model.network, theirs):  # In fp32, the mean over 50,257 logits moves a share by 0.002.
        network.double()
    scores, ids = triptych.head_scores(model), torch.tensor(model.encode([prompt]))
    assert leading_heads(scores["previous_token"], 1) == {(4, 11)}
    assert leading_heads(scores["induction"], 5) == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}
    table, (mary,), (john,) = theirs.lm_head.weight, *model.tokenizer.encode([" Mary", " John"])
    for options in ({}, {"against": "John", "bos": True}):
        assert leading_heads(triptych.lens(model, prompt, **options).shares["heads"], 2) == {(9, 6), (9, 9)}
    for against, direction in ((None, table[mary] - table.mean(0)), ("John", table[mary] - table[john])):
        found = triptych.lens(model, prompt, against=against).shares["heads"]
        torch.testing.assert_close(found, hooks.gpt2_direct_shares(theirs, ids, direction).float(), atol=1e-5, rtol=0)
    changed = prompt.replace(", John", ", Mary")

    def difference(text):
        logits = theirs(torch.tensor(model.encode([text]))).logits[0, -1]
        return logits[mary] - logits[john]

    runs = [partial(difference, text) for text in (prompt, changed)]
    expected = hooks.restored([theirs.transformer.h[8].attn.c_proj], hooks.heads(12, 64), *runs, before=True)
    found = triptych.patch(model, prompt, changed, parts="heads").restored["decoder.*.heads"].shares
    torch.testing.assert_close(found[8:9], expected.float(), atol=1e-5, rtol=0)
