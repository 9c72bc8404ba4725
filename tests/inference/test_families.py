import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers as hf

import triptych
from tests.support import parity, tiny
from tests.support.commands import refusal
from tests.support.commands import triptych as command
from tests.support.published import edit_config, reference
from triptych.nn.sampling import SamplingConfig

TEXTS = ["Bread and CHEESE, of course", "rain", "a very long match of the team in the snow"]


@pytest.fixture
def copy(published, tmp_path):
    return lambda name: shutil.copytree(published(name), tmp_path / name)


@pytest.mark.parametrize(
    "name",
    [
        "bert",
        "bert-mlm",
        "distilbert",
        "distilbert-mlm",
        "roberta",
        "roberta-mlm",
        "xlm-roberta",
        "modernbert",
        "modernbert-mlm",
    ],
)
def test_berts_match_transformers(published, name):
    parity.check_documents(published(name), TEXTS)


def pooled(folder, options):
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(options))
    return folder


@pytest.mark.parametrize(
    ("options", "pooling"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False}, "mean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ({"pooling_mode": "mean"}, "mean"),
        ({"pooling_mode": ["cls"]}, "cls"),
    ],
)
def test_a_sentence_model_is_pooled_as_it_says(copy, options, pooling):
    folder = pooled(copy("bert-mlm"), options)
    assert triptych.load(folder).config.pooling == pooling
    parity.check_documents(folder, TEXTS)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"pooling_mode_max_tokens": True}, "max pooling"),
        ({"pooling_mode": "lasttoken"}, "lasttoken pooling"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, "cls and mean pooling"),
    ],
)
def test_another_pooling_is_refused_by_name(copy, options, named):
    assert named in refusal("predict", pooled(copy("bert-mlm"), options))


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_added_tokens_have_the_ids_of_transformers_also_once_exported(copy, tmp_path, name):
    folder, text = copy(name), "rain [PAUSE] one Zorblax zorblax[PAUSE]two"
    tokenizer, model = hf.AutoTokenizer.from_pretrained(folder), reference(folder)
    tokenizer.add_tokens(["zorblax"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["[PAUSE]"]}, False)
    tokenizer.save_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    command("export", folder, tmp_path / "exported")
    for place in (folder, tmp_path / "exported"):
        assert triptych.load(place).tokenizer.encode([text]) == [tokenizer.encode(text, add_special_tokens=False)]


@pytest.mark.parametrize("layout", ["added_tokens", "added_tokens_decoder", "special_tokens_map"])
def test_tokens_that_are_listed_beside_a_vocabulary_are_added(copy, layout):
    folder, text = copy("bert"), "rain <Pause> snow"
    *words, _ = (folder / "vocab.txt").read_text(encoding="utf-8").split("\n")
    (folder / "vocab.txt").write_text("\n".join(words), encoding="utf-8")
    file, content = {
        "added_tokens": (layout, {"<pause>": len(words)}),
        "added_tokens_decoder": ("tokenizer_config", {layout: {len(words): {"content": "<Pause>", "special": True}}}),
        "special_tokens_map": (layout, {"additional_special_tokens": ["<Pause>"]}),
    }[layout]
    (folder / f"{file}.json").write_text(json.dumps(content))
    (ids,) = triptych.load(folder).encode([text])
    assert ids == hf.AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False)
    assert ids[1] == len(words)


def test_a_cased_vocabulary_keeps_its_case(copy):
    folder = copy("bert")
    (folder / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False}))
    parity.check_documents(folder, TEXTS)


@pytest.mark.parametrize("name", ["vit", "vit-base", "dinov2", "dinov2-gated"])
def test_vits_match_transformers(published, name):
    parity.check_images(published(name), [tiny.picture("red", size=(31, 17)), tiny.picture("blue", size=(19, 40))])


@pytest.mark.parametrize("name", ["gpt2", "llama", "llama3", "qwen2", "qwen3"])
def test_language_models_match_transformers(published, name):
    parity.check_language_model(published(name), [*TEXTS, " für  12 rain"], new_tokens=12)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": list(range(1, 250))},
        {"bad_words_ids": [[token] for token in range(1, 250)]},
        {"do_sample": True, "top_k": 1, "repetition_penalty": 3.0},
    ],
)
def test_a_language_model_follows_its_generation_config(published, copy, options):
    edit_config(folder := copy("llama3"), "generation_config.json", **options)
    parity.check_language_model(folder, TEXTS, new_tokens=12)
    assert triptych.load(folder)(TEXTS) != triptych.load(published("llama3"))(TEXTS)


def test_a_language_model_stops_and_draws_as_its_generation_config_says(copy):
    plain = triptych.load(folder := copy("qwen3"))
    (found,) = plain.generate({1: plain.encode(["rain"])[0]}, SamplingConfig(max_new_tokens=9)).values()
    stop = next(token for token in found.tokens if token != found.tokens[0])
    edit_config(folder, "generation_config.json", eos_token_id=[stop, 0], do_sample=True, temperature=0.7, top_p=0.8)
    model = triptych.load(folder)
    before = plain.tokenizer.decode([found.tokens[: found.tokens.index(stop)]])
    assert [model(["rain"], temperature=0)[0]["continuation"]] == before
    drawn = {"seed": 1, "max_new_tokens": 3}
    assert model(TEXTS, **drawn) == plain(TEXTS, **drawn, temperature=0.7, top_p=0.8, top_k=50) != plain(TEXTS, **drawn)


@pytest.mark.parametrize("option", ["min_new_tokens", "max_length", "forced_eos_token_id", "top_h"])
def test_a_generation_option_that_is_not_followed_is_named(copy, option):
    edit_config(folder := copy("llama"), "generation_config.json", **{option: 5})
    assert f"'{option}' is not followed" in command("predict", folder, stdin="rain").err


@pytest.mark.parametrize(("option", "value"), [("temperature", "hot"), ("repetition_penalty", 0), ("top_p", 2)])
def test_a_generation_option_that_makes_no_sense_is_refused(copy, option, value):
    edit_config(folder := copy("llama"), "generation_config.json", **{option: value})
    with pytest.raises(triptych.InputError, match=f"its {option} is {value!r}, and it should be"):
        triptych.load(folder)


def test_a_translators_max_length_of_20_counts_unless_it_is_the_old_default(copy):
    edit_config(folder := copy("marian"), "generation_config.json", max_length=20)
    assert triptych.load(folder).config.search.max_length == 19
    (folder / "generation_config.json").unlink()
    edit_config(folder, max_length=20)
    assert triptych.load(folder).config.search.max_length is None


def test_a_chats_markers_are_found_in_a_prompt(copy):
    edit_config(folder := copy("qwen2"), eos_token_id=1)
    assert triptych.load(folder).encode(["rain<|im_end|>"])[0][-1] == 1


def test_marian_has_the_tokens_and_the_search_of_transformers(published):
    ours, theirs = triptych.load(folder := published("marian")), hf.AutoTokenizer.from_pretrained(folder)
    texts = ["one two  three", ">>deu<< five Ｆour ✓", "fünf sechs eins", "Bread and CHEESE"]
    expected = theirs(texts, text_target=texts)
    assert [[*ids, 0] for ids in ours.encode(texts)] == expected["input_ids"]
    assert [[*ids, 0] for ids in ours.tokenizer.for_targets.encode(texts)] == expected["labels"]
    generated = reference(folder).generate(**theirs(texts, padding=True, return_tensors="pt"))
    written = [" ".join(text.split()) for text in theirs.decode(generated, skip_special_tokens=True)]
    assert [result["translation"] for result in ours(texts)] == written


@pytest.mark.parametrize("name", ["llama", "xlm-roberta", "modernbert", "marian"])
def test_attention_is_shown_with_a_label_for_every_token(published, name):
    subject = triptych.load(published(name)).subject("one two rain")
    (_, keys), *_ = subject.axes.values()
    assert len(keys) == subject.inputs[0].shape[1]
    triptych.attend(triptych.load(published(name)), "one two rain")


@pytest.mark.parametrize("name", ["t5", "flan-t5", "umt5", "marian"])
def test_translators_match_transformers(published, name):
    parity.check_translator(
        published(name), ["one two " * 12, "six", "five four"], ["eins", "sechs " * 20, "fünf vier"]
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t5", "one </s> <pad>"),
        ("gpt2", "<|endoftext|>"),
        ("bert", "[SEP] [PAD]"),
        ("xlm-roberta", "<s> one </s><pad>"),
        ("roberta", "<s></s>"),
        ("marian", "</s><pad>"),
    ],
)
def test_a_control_token_in_a_users_text_stays_text(published, name, text):
    model = triptych.load(published(name))
    control = model.description.control
    assert not {control.pad, control.start, control.end} & set(model.encode([text])[0])


def test_t5_is_told_its_task(published):
    model = triptych.load(published("t5"))
    assert model.encode(["one", " "]) == model.tokenizer.encode(["translate English to German: one", ""])
    assert model(["two"], prefix="one") == model(["one two"], prefix="") != model(["one two"])
    assert model(["One. Two."], prefix="summarize:") == model(["One. Two."], prefix="summarize:", whole_lines=True)
    assert model(["One. Two."]) != model(["One. Two."], whole_lines=True)


@pytest.mark.parametrize("layout", ["shards", "bin", "half"])
def test_weights_load_however_they_are_stored(copy, layout):
    folder = copy("gpt2")
    theirs = reference(folder).half().float()
    (folder / "model.safetensors").unlink()
    if layout == "bin":
        torch.save(theirs.state_dict(), folder / "pytorch_model.bin")
    else:
        theirs.to(torch.half if layout == "half" else torch.float).save_pretrained(folder, max_shard_size="20KB")
    ids = torch.tensor([[5, 6, 7]])
    parity.agree(triptych.load(folder).network(ids), theirs.float()(ids).logits)


def test_a_pickle_that_would_run_code_is_refused(copy, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    folder = copy("gpt2")
    (folder / "model.safetensors").unlink()
    torch.save({"wte.weight": Trap()}, folder / "pytorch_model.bin")
    assert "holds more than tensors" in refusal("predict", folder, stdin="one")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("bert", {"model_type": "deberta"}, "'deberta'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        ("marian", {"share_encoder_decoder_embeddings": False}, "share_encoder_decoder_embeddings"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"hidden_act": "mish"}, "hidden_act 'mish'"),
        ("bert", {"problem_type": "regression"}, "regression"),
        ("bert", {"num_hidden_layers": 1}, "left unused: 'encoder.layer.1."),
        ("bert", {"num_hidden_layers": 3}, "lacks the weight encoder.layer.2."),
        ("bert", {"intermediate_size": 41}, "feedforward"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("t5", {"relative_attention_max_distance": 64}, "relative_attention_max_distance"),
        ("vit", {"qkv_bias": False}, "qkv_bias"),
        ("vit", {"file": "preprocessor_config.json", "do_center_crop": True}, "do_center_crop"),
        ("vit", {"file": "preprocessor_config.json", "size": {"shortest_edge": 12}}, "size"),
    ],
)
def test_what_would_change_the_output_is_refused_by_name(copy, name, options, named):
    edit_config(folder := copy(name), **options)
    assert named in refusal("predict", folder)


def test_an_output_layer_that_the_config_calls_tied_must_be_so(copy):
    file = copy("gpt2") / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file(weights | {"lm_head.weight": weights["transformer.wte.weight"] + 1}, file)
    assert "left unused: 'lm_head.weight'" in refusal("predict", file.parent)


@pytest.mark.parametrize(
    ("name", "file"), [("gpt2", "tokenizer.json"), ("gpt2", "model.safetensors"), ("vit", "preprocessor_config.json")]
)
def test_a_missing_file_is_named(copy, name, file):
    ((folder := copy(name)) / file).unlink()
    assert f"has no {file}" in refusal("predict", folder)


def test_a_model_without_a_head_says_how_to_get_one(published):
    assert "--model.pretrained" in refusal("predict", published("bert-mlm"), stdin="rain")


def test_a_published_model_is_scored_and_exported_as_it_is(published, tmp_path):
    rows = tiny.documents(30)
    guesses = triptych.load(published("bert"))([text for text, _ in rows])
    table = tiny.write_table(tmp_path / "texts.csv", rows)
    picture = ["--picture", tmp_path / "confusion.png"]
    (report,) = command("evaluate", published("bert"), "--data.path", table, "--json", *picture).objects
    right = sum(guess["label"] == label for guess, (_, label) in zip(guesses, rows, strict=True))
    assert report["metrics"]["test/accuracy"] == right / 30
    command("export", published("bert"), tmp_path / "exported")
    assert triptych.load(tmp_path / "exported")([text for text, _ in rows]) == guesses
