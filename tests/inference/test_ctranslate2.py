"""The oracle is the model that was exported. Weights are random, so that no zero or unit hides a misplaced one."""

import operator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.support import tiny
from triptych import InputError, load
from triptych.core import CoreConfig
from triptych.data.tokenizer import Tokenizer
from triptych.export.exporting import export_model
from triptych.nn.generation import Generation
from triptych.registry import find_task
from triptych.tasks.language_model.model import LanguageModelDescription

TEXTS = ["one two three", "a", "six five four three two one", "two", "four four"]
CONVERTED = {
    "default": {},
    "multi30k": {"positions": "rotary", "heads": 4},
    "learned, post-norm": {"positions": "learned", "norm_placement": "post", "activation": "relu", "norm_bias": False},
    "no positions": {"positions": "none", "activation": "gelu_tanh", "attention_width": 16, "norm_epsilon": 0.1},
    "llama": {"positions": "rotary", "rotary_base": 50, "norm": "rms", "activation": "swiglu", "bias": False},
    "grouped": {"heads": 4, "key_value_heads": 2, "activation": "geglu", "positions": "rotary"},
    "multi-query": {"key_value_heads": 1, "bias": False, "qkv_bias": True, "activation": "geglu_exact"},
}
FOR_DECODERS = {
    "qk_norm": {"qk_norm": True, "positions": "rotary", "key_value_heads": 1},
    "alibi": {"positions": "alibi", "heads": 6, "attention_width": 24, "activation": "silu"},
    "llama3": {"positions": "rotary", "rotary_scaling": "llama3", "yarn_factor": 8, "yarn_length": 16},
}
REFUSED = {
    "mixer": "linear",
    "window": 3,
    "activation": "relu_squared",
    "attention_sinks": True,
    "score_cap": 5.0,
    "short_convolution": 4,
    "gated_output": True,
    "layer_scale": 0.5,
    "first_norm": False,
    "positions": "relative",
    "rotary_base": [100.0, 1000.0],
}


def saved(folder, task, core=None, *, rules=None, positions=None, **settings):
    spec, tokenizer = find_task(task), Tokenizer.train(TEXTS * 2, 270)
    sizes = {"vocabulary_size": len(tokenizer), "max_length": 32, "generation": rules or Generation()}
    sizes["positions"] = positions
    is_translator = task == "translation"
    data = replace(tiny.TRANSLATION, **sizes) if is_translator else LanguageModelDescription(text_columns=[], **sizes)
    kind, core = spec.predictor_type, {"width": 32, "heads": 2, "layers": 2, "feedforward": 48} | (core or {})
    config = kind.config_type(core=CoreConfig(**core), **{"tie_embeddings": False} | settings)
    kind(spec, tiny.scrambled(spec.build_network(config, data)), config, data, tokenizer).save(folder / "original")
    return folder / "original"


def both(folder, original, int8=False):
    export_model(original, folder / "exported", "ctranslate2", lambda _: (TEXTS[:1], "texts"), int8=int8)
    return load(original, "cpu"), load(folder / "exported")


def assert_same_results(original, exported, texts=TEXTS, **options):
    expected, found = (model(texts, **options) for model in (original, exported))
    assert found == [result | {"score": pytest.approx(result["score"], abs=2e-3)} for result in expected]


def assert_same_translator(original, exported, **options):
    sources = original.encode(TEXTS)
    expected, found = (model.losses(sources, sources[::-1]) for model in (original, exported))
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    assert_same_results(original, exported, beam_size=1, **options)


def assert_same_language_model(original, exported):
    windows = [window for window in original.encode(TEXTS) if window[2:]]
    for expected, found in zip(*(m.record_windows(windows, context=1) for m in (original, exported)), strict=True):
        np.testing.assert_allclose(found.losses, expected.losses, atol=2e-3)
    assert_same_results(original, exported, max_new_tokens=8, temperature=0)


@pytest.mark.parametrize("name", CONVERTED)
def test_a_translator_gives_the_same_losses_and_translations(tmp_path, name):
    assert_same_translator(*both(tmp_path, saved(tmp_path, "translation", CONVERTED[name])))


@pytest.mark.parametrize("name", CONVERTED | FOR_DECODERS)
def test_a_language_model_gives_the_same_losses_and_continuations(tmp_path, name):
    assert_same_language_model(*both(tmp_path, saved(tmp_path, "language_model", (CONVERTED | FOR_DECODERS)[name])))


def test_learned_positions_past_the_trained_length_are_exported(tmp_path):
    models = both(tmp_path, saved(tmp_path, "language_model", {"positions": "learned"}, positions=64))
    assert_same_results(*models, max_new_tokens=50, max_context=64, temperature=0)


def test_the_settings_beside_the_core_are_converted(tmp_path):
    settings = {"decoder_layers": 1, "scale_embeddings": False, "embedding_norm": True, "tie_embeddings": True}
    models = both(tmp_path, saved(tmp_path, "translation", **settings))
    assert_same_translator(*models)
    # The engine shares a forbidden token's probability among the others, so its scores differ.
    expected, found = ([r["translation"] for r in model(TEXTS, beam_size=1, no_repeat_ngram=2)] for model in models)
    assert found == expected


@pytest.mark.parametrize("name", ["t5", "marian"])
def test_a_published_translator_is_converted(published, tmp_path, name):
    original, exported = both(tmp_path, published(name))
    sources = original.encode(TEXTS)
    np.testing.assert_allclose(exported.losses(sources, sources), original.losses(sources, sources), rtol=1e-3)
    expected, found = (model(TEXTS, beam_size=1, max_length=6) for model in (original, exported))
    assert [result["translation"] for result in found] == [result["translation"] for result in expected]


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_published_language_model_is_converted(published, tmp_path, name):
    assert_same_language_model(*both(tmp_path, published(name)))


@pytest.mark.parametrize("positions", ["learned", "rotary"])
def test_a_continuation_goes_past_the_models_length_as_the_originals_does(tmp_path, positions):
    models = both(tmp_path, saved(tmp_path, "language_model", {"positions": positions}))
    assert_same_results(*models, [*TEXTS, "one " * 40], max_new_tokens=70)
    assert_same_results(*models, [*TEXTS, "one " * 40], max_new_tokens=25)


def test_banned_and_stopping_tokens_are_heeded(tmp_path):
    rules = Generation(banned=tuple(range(3, 200)), stops=tuple(range(200, 215)), renormalise=True)
    assert_same_results(*both(tmp_path, saved(tmp_path, "language_model", rules=rules)), max_new_tokens=12)


def test_draws_follow_the_originals_probabilities_and_a_seed_repeats_them(tmp_path):
    original, exported = both(tmp_path, saved(tmp_path, "language_model"))
    options = {"max_new_tokens": 1, "temperature": 2.0, "top_k": 8, "top_p": 0.7}
    expected, found = (
        np.unique(
            [round(result["score"], 2) for result in model(TEXTS[:1] * 1000, seed=0, **options)], return_counts=True
        )
        for model in (original, exported)
    )
    assert 1 < len(expected[0]) < 8
    np.testing.assert_allclose(found[0], expected[0], atol=0.011)
    np.testing.assert_allclose(found[1], expected[1], atol=80)
    first, again, other = (exported(TEXTS, temperature=3, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    seeded = [partial(exported, TEXTS[:1], seed=seed, max_new_tokens=10) for seed in range(16)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(operator.call, seeded)) == list(map(operator.call, seeded))
    assert exported(TEXTS, temperature=1e-40, max_new_tokens=5) == exported(TEXTS, max_new_tokens=5)
    assert exported(TEXTS, temperature=3) != exported(TEXTS, temperature=3)


def test_int8_is_smaller_and_close(tmp_path):
    original, exported = both(tmp_path, saved(tmp_path, "translation", {"width": 64, "feedforward": 256}), int8=True)
    sources = original.encode(TEXTS)
    np.testing.assert_allclose(exported.losses(sources, sources), original.losses(sources, sources), rtol=0.1)
    files = tmp_path / "original" / "model.safetensors", tmp_path / "exported" / "ctranslate2" / "model.bin"
    assert files[1].stat().st_size < 0.35 * files[0].stat().st_size


@pytest.mark.parametrize(
    ("task", "core"),
    [
        *(("language_model", {name: value}) for name, value in REFUSED.items()),
        ("language_model", {"qk_norm": True, "norm_epsilon": 0.01}),
        ("language_model", {"yarn_factor": 2, "yarn_length": 16, "positions": "rotary"}),
        *(("translation", core) for core in ({"positions": "alibi"}, {"qk_norm": True})),
    ],
)
def test_a_setting_that_the_engine_lacks_is_refused_by_name(tmp_path, task, core):
    assert core.keys() <= {field.name for field in fields(CoreConfig)}
    with pytest.raises(InputError, match=f"CTranslate2 has .*model.core.{next(iter(core))}"):
        both(tmp_path, saved(tmp_path, task, core))
    assert not (tmp_path / "exported").exists()


@pytest.mark.parametrize("placement", ["pre", "post"])
def test_int8_survives_a_last_norm_with_one_huge_channel(tmp_path, placement):
    """As GPT-2's has. The output layer scales it back, so it must not drown the others."""
    model = load(saved(tmp_path, "language_model", {"norm_placement": placement}), "cpu")
    decoder = model.network.decoder
    norm = decoder.norm if placement == "pre" else decoder.blocks[-1].feedforward.norm
    windows = model.encode([" ".join(TEXTS)])

    def error(folder):
        model.save(folder / "original")
        expected, found = (each.record_windows(windows)[0].losses for each in both(folder, folder / "original", True))
        return np.abs(found - expected).mean()

    usual = error(tmp_path / "usual")
    norm.weight.data[0] *= 300
    norm.bias.data[0] *= 300
    model.network.output_table.data[:, 0] /= 300
    assert error(tmp_path / "huge") < 1.5 * usual


def test_int8_products_do_not_overflow(tmp_path):
    """Weights and activations that are all at the ends of their range lose nothing to rounding, only to overflow."""
    model = load(saved(tmp_path, "language_model", {"layers": 1, "norm": "layer"}), "cpu")
    feedforward = model.network.decoder.blocks[0].feedforward
    feedforward.norm.weight.data.zero_()
    feedforward.norm.bias.data.fill_(1)
    feedforward.sublayer.input.weight.data.fill_(0.1)
    feedforward.sublayer.input.bias.data.fill_(-2.2)
    model.save(tmp_path / "ends" / "original")
    windows = model.encode([" ".join(TEXTS)])
    pair = both(tmp_path / "ends", tmp_path / "ends" / "original", int8=True)
    expected, found = (each.record_windows(windows)[0].losses for each in pair)
    assert np.abs(found - expected).mean() < 0.05


def test_the_engine_leaves_torch_its_threads(tmp_path):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        both(tmp_path, saved(tmp_path, "translation"))[1](TEXTS)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


def test_a_repetition_penalty_is_refused(tmp_path):
    with pytest.raises(InputError, match="repetition_penalty"):
        both(tmp_path, saved(tmp_path, "language_model", rules=Generation(repetition_penalty=1.1)))
