"""Holding a model folder's results in this core against those of transformers."""

import torch
import transformers as hf
from torch.testing import assert_close

import triptych
from tests.support.published import reference
from triptych.core import capture_attention
from triptych.nn.tokens import pad


def agree(ours, theirs, real=None):
    """Within 1e-4, in the rows of `real` tokens."""
    if real is not None:
        ours, theirs = (x.transpose(1, 2)[real] if x.ndim == 4 else x[real] for x in (ours, theirs))
    assert_close(ours, theirs, atol=1e-4, rtol=0)


def _weights(captured, part):
    return [calls[0] for name, calls in captured.items() if part in name]


def _attentions_agree(ours, theirs, real=None):
    assert len(theirs) > 1
    for our_layer, their_layer in zip(ours, theirs, strict=True):
        agree(our_layer, their_layer, real)


@torch.no_grad()
def check_documents(folder, texts, attention_type=torch.float32):
    ours, theirs = triptych.load(folder, "cpu"), reference(folder)
    batch = hf.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    ids, real = batch["input_ids"], batch["attention_mask"].bool()
    assert torch.equal(ours.description.batch(ours.encode(texts)), ids)
    with capture_attention(ours.network.to(attention_type)) as captured:
        ours.network.features(ids)
    theirs.to(attention_type)
    for row, length in enumerate(real.sum(1).tolist()):  # Alone, since in fp64 padding gives transformers NaN.
        attentions = theirs(ids[row : row + 1, :length], output_attentions=True).attentions
        in_batch = [own[row : row + 1, :, :length, :length].float() for own in _weights(captured, "")]
        _attentions_agree(in_batch, [own.float() for own in attentions])
    ours.network.float()
    expected = theirs.float()(ids, real)
    last = theirs.base_model(ids, real).last_hidden_state
    mean = (last * real[..., None]).sum(1) / real.sum(1, keepdim=True)
    vectors = mean if ours.config.pooling == "mean" else last[:, 0]
    is_normalised = (folder / "modules.json").exists() and "Normalize" in (folder / "modules.json").read_text()
    agree(ours.embed(texts), torch.nn.functional.normalize(vectors) if is_normalised else vectors)
    if ours.classes:
        agree(ours.network(ids), expected.logits)
        assert [r["label"] for r in ours(texts)] == [theirs.config.id2label[int(i)] for i in expected.logits.argmax(1)]


@torch.no_grad()
def check_images(folder, images):
    ours, theirs = triptych.load(folder, "cpu"), reference(folder)
    pixels = hf.AutoImageProcessor.from_pretrained(folder, backend="pil")(images, return_tensors="pt")["pixel_values"]
    expected = theirs(pixels, output_attentions=True)
    with capture_attention(ours.network) as captured:
        features = ours.embed(images)
    _attentions_agree(_weights(captured, ""), expected.attentions)
    if ours.classes:
        agree(ours.logits(ours.encode(images)), expected.logits)
    else:
        agree(features, expected.last_hidden_state[:, 0])


@torch.no_grad()
def check_language_model(folder, prompts, new_tokens):
    ours, theirs = triptych.load(folder, "cpu"), reference(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    encoded = ours.encode(prompts)
    assert encoded == tokenizer(prompts)["input_ids"]
    ids, real = pad(encoded), pad([[1] * len(tokens) for tokens in encoded]).bool()
    expected = theirs(ids, attention_mask=real, output_attentions=True)
    agree(ours.network(ids), expected.logits, real)
    with capture_attention(ours.network) as captured:
        ours.network(ids)
    _attentions_agree(_weights(captured, ""), expected.attentions, real)
    for tokens, result in zip(encoded, ours(prompts, max_new_tokens=new_tokens), strict=True):
        prompt = torch.tensor([tokens])
        generated = theirs.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new_tokens)
        before, whole = tokenizer.decode([tokens, generated[0].tolist()], skip_special_tokens=True)
        assert before + result["continuation"] == whole


@torch.no_grad()
def check_translator(folder, sources, targets):
    ours, theirs = triptych.load(folder, "cpu"), reference(folder)
    control = ours.description.control
    tokenizer, source = hf.AutoTokenizer.from_pretrained(folder), ours.description.batch(ours.encode(sources))
    texts = [f"{ours.description.prefix.strip()} {text.strip()}".strip() for text in sources]
    assert [row[row != control.pad].tolist() for row in source] == tokenizer(texts)["input_ids"]
    target = pad(ours.tokenizer.for_targets.encode(targets), control, start=True)
    real_source, real_target = source != control.pad, (target != control.pad) | (torch.arange(target.shape[1]) == 0)
    expected = theirs(source, real_source, target, output_attentions=True)
    agree(ours.network(source, target), expected.logits, real_target)
    with capture_attention(ours.network) as captured:
        ours.network(source, target)
    decoder = {name: calls for name, calls in captured.items() if name.startswith("decoder")}
    _attentions_agree(_weights(captured, "encoder."), expected.encoder_attentions, real_source)
    _attentions_agree(_weights(decoder, "self_attention"), expected.decoder_attentions, real_target)
    _attentions_agree(_weights(decoder, "cross_attention"), expected.cross_attentions, real_target)
    for beam_size in (1, 3):
        generated = theirs.generate(source, attention_mask=real_source, max_new_tokens=14, num_beams=beam_size)
        found = [result["translation"] for result in ours(sources, beam_size=beam_size, max_length=14)]
        # A random model writes padding, which has no name in a tokenizer without settings.
        rows = [[token for token in row if token != control.pad] for row in generated.tolist()]
        written = tokenizer.decode(rows, skip_special_tokens=True)
        assert found == [" ".join(text.split()) for text in written]
        assert any(found)
