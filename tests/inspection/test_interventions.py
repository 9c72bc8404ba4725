import math
import shutil
from unittest import mock

import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

import triptych
from tests.support import hooks, tiny
from tests.support.commands import logged, refusal
from tests.support.commands import triptych as command
from tests.support.published import reference
from triptych.core import CoreConfig, Stack, Visibility, capture_attention
from triptych.core.mixers import MIXERS
from triptych.models.answers import Answers
from triptych.registry import find_task
from triptych.tasks.language_model.model import LanguageModel, LanguageModelConfig
from triptych.tasks.language_model.predictor import LanguagePredictor

CLEAN, CHANGED = "rain and bread and cheese", "rain and and and cheese"
CLOSE = {"atol": 2e-3, "rtol": 1e-3}


def stack(**options):
    return tiny.scrambled(Stack(CoreConfig(width=8, heads=2, layers=2, **options))).eval()


def with_core(published, **options):
    """A language model with random weights."""
    model = triptych.load(published("gpt2"))
    config = LanguageModelConfig(core=CoreConfig(width=16, heads=2, layers=2, **options))
    network = tiny.scrambled(LanguageModel(config, model.description)).eval()
    return LanguagePredictor(find_task("language_model"), network, config, model.description, model.tokenizer)


def test_reading_changes_no_bit_and_no_hook_outlives_the_context():
    network, x = stack(), torch.randn(2, 5, 8)
    with triptych.intervene(network, "*") as seen:
        y = network(x)
    found = {name.removeprefix("encoder."): tensor for name, (tensor,) in seen.items()}
    assert torch.equal(network(x), y)
    assert torch.equal(found["0.residual_pre"], x)
    assert torch.equal(found["1.residual_mid"], found["0.residual_post"] + found["1.attention"])
    assert torch.equal(network.norm(found["1.residual_mid"] + found["1.feedforward"]), y)
    with pytest.raises(triptych.InputError), triptych.intervene(network, ["*", "nothing"], {"*": 0}):
        pass
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in network.modules())


def zero_in_place(x):
    x[:] = 0


@pytest.mark.parametrize("zero", [0, torch.zeros(4), lambda x: 0 * x, zero_in_place])
def test_a_head_at_zero_is_a_head_without_its_output_weights(zero):
    network, x = stack(), torch.randn(2, 5, 8)
    with triptych.intervene(network, "encoder.1.heads.1", {"encoder.*.heads.1": zero}) as seen:
        y = network(x)
    for block in network.blocks:
        block.self_attention.sublayer.output.weight.data[:, 4:] = 0
    assert_close(y, network(x))
    assert torch.equal(seen["encoder.1.heads.1"][0], torch.zeros(2, 5, 4))


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        ({"decoder.0.heads": 0}, "from encoder.0 to encoder.1"),
        ({"encoder.0.heads.2": 0}, "they are 0 to 1"),
        ({"encoder.0.attention": torch.zeros(1, 4, 8)}, r"the shape \(2, 5, 8\)"),
        ({"encoder.0.heads.*": lambda heads: heads[:, 1:].zero_()}, "must return nothing, or a tensor of the shape"),
        ({"encoder.0.attention": "mean"}, "a number, a tensor or a function"),
    ],
)
def test_a_wrong_name_or_shape_is_refused(replace, message):
    network = stack()
    with pytest.raises(triptych.InputError, match=message), triptych.intervene(network, replace=replace):
        network(torch.randn(2, 5, 8))


def test_weights_can_be_watched_while_a_head_is_replaced():
    network, x = stack(mixer="delta"), torch.randn(1, 5, 8)
    with capture_attention(network, [1]) as plain:
        network(x)
    with triptych.intervene(network, replace={"*.1.heads": 0}), capture_attention(network, [1]) as replaced:
        network(x)
    assert_close(replaced, plain)


def runs(subjects, found, logits):
    """For each input, a function that gives the followed difference of logits on transformers' model."""
    answer, against = found.contrast.answer, found.contrast.against

    def difference(inputs):
        row = logits(*inputs).flatten(0, -2)[-1]
        return row[answer] - (row.mean() if against is None else row[against])

    return [lambda inputs=subject.inputs: difference(inputs) for subject in subjects]


def test_patching_a_language_model_matches_hooks(published):
    model, theirs = triptych.load(published("gpt2")), reference(published("gpt2"))
    found = triptych.patch(model, CLEAN, CHANGED, answer="a", against="b")
    subjects, blocks = model.questions([CLEAN, CHANGED]), theirs.transformer.h
    both, places = runs(subjects, found, lambda ids: theirs(ids).logits), hooks.tokens(subjects[0].inputs[0].shape[1])
    expected = {
        "residual_pre": hooks.restored(blocks, places, *both, before=True),
        "heads": hooks.restored([block.attn.c_proj for block in blocks], hooks.heads(3, 8), *both, before=True),
        "attention": hooks.restored([block.attn for block in blocks], places, *both, before=False),
        "feedforward": hooks.restored([block.mlp for block in blocks], places, *both, before=False),
    }
    assert_close({name.rpartition(".")[2]: own.shares for name, own in found.restored.items()}, expected, **CLOSE)
    assert "bread → and" in found.restored["decoder.*.attention"].columns


def test_patching_a_classifier_matches_hooks(published):
    model, theirs = triptych.load(published("bert")), reference(published("bert"))
    found = triptych.patch(model, CLEAN, CHANGED, answer="Food", against="sport")
    layers, both = theirs.bert.encoder.layer, runs(model.questions([CLEAN, CHANGED]), found, lambda x: theirs(x).logits)
    expected = {
        "residual_pre": hooks.restored(layers, hooks.tokens(7), *both, before=True),
        "heads": hooks.restored([own.attention.output.dense for own in layers], hooks.heads(3, 8), *both, before=True),
        "feedforward": hooks.restored([own.output.dense for own in layers], hooks.tokens(7), *both, before=False),
    }
    assert_close({part: found.restored[f"encoder.*.{part}"].shares for part in expected}, expected, **CLOSE)


def test_patching_an_images_regions_matches_hooks(published):
    model, theirs = triptych.load(published("vit")), reference(published("vit"))
    images = tiny.picture("red"), tiny.picture("blue")
    found = triptych.patch(model, *images, parts="residual", span=2)
    (table,), both = found.restored.values(), runs(model.questions(images), found, lambda x: theirs(x).logits)
    assert table.positions == [[0], [1, 2, 4, 5], [3, 6], [7, 8], [9]]
    layers = [module for module in theirs.modules() if type(module).__name__ == "ViTLayer"]
    places = [(slice(None), region) for region in table.positions]
    assert_close(table.shares, hooks.restored(layers, places, *both, before=True), **CLOSE)


def test_patching_a_translator_matches_hooks(published):
    model, theirs = triptych.load(published("t5")), reference(published("t5"))
    sources, options = ["one two three", "one four three"], {"target": "eins"}
    found = triptych.patch(model, *sources, answer="zwei", against="vier", **options)
    subjects = model.questions(sources, **options)
    both = runs(subjects, found, lambda source, fed: theirs(source, decoder_input_ids=fed, use_cache=False).logits)
    cross = [block.layer[1].EncDecAttention.o for block in theirs.decoder.block]
    places = hooks.tokens(subjects[0].inputs[0].shape[1])
    expected = {
        "decoder.*.cross_heads": hooks.restored(cross, hooks.heads(3, 8), *both, before=True),
        "encoder.*.residual_pre": hooks.restored(theirs.encoder.block, places, *both, before=True),
    }
    assert_close({name: found.restored[name].shares for name in expected}, expected, **CLOSE)


def test_a_translators_answer_is_the_first_token_that_differs(trained):
    model, sources = triptych.load(trained("translation")), ["one two three", "one five three"]
    first, second = (result["translation"].split() for result in model(sources))
    found = triptych.patch(model, *sources)
    assert [name.strip("␣") for name in found.contrast.names] == next(
        [a, b] for a, b in zip(first, second, strict=True) if a != b
    )
    assert found.restored["encoder.*.residual_pre"].shares[0].tolist() == pytest.approx([0, 1, 0, 0], abs=1e-4)


def test_the_lens_and_direct_shares_match_hooks(published):
    model, theirs = triptych.load(published("gpt2")), reference(published("gpt2"))
    found, ids = triptych.lens(model, CLEAN, answer="a", against="b"), torch.tensor(model.encode([CLEAN]))
    streams = [hooks.input_of(part, lambda: theirs(ids)) for part in (*theirs.transformer.h, theirs.transformer.ln_f)]
    assert_close(found.logits, theirs.lm_head(theirs.transformer.ln_f(torch.cat(streams)[:, -1])), atol=1e-4, rtol=0)
    direction = theirs.lm_head.weight[found.contrast.answer] - theirs.lm_head.weight[found.contrast.against]
    assert_close(found.shares["heads"], hooks.gpt2_direct_shares(theirs, ids, direction), atol=1e-4, rtol=0)
    assert found.rest == pytest.approx((theirs.transformer.ln_f.bias @ direction).item(), abs=1e-4)


@pytest.mark.parametrize(("name", "start"), [("gpt2", [0]), ("llama", [])])
def test_bos_starts_a_prompt_once(published, name, start):
    ids = torch.tensor([start + triptych.load(published(name)).encode([CLEAN])[0]])
    (report,) = command("lens", published(name), CLEAN, "--bos", "--json").objects
    expected = reference(published(name))(ids).logits[0, -1].softmax(-1).max().item()
    assert report["layers"][-1]["probability"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "shown"), [("gpt2", ["␣bread", "↵", "␣", "<|endoftext|>"]), ("t5", ["␣eins", "␣", "</s>"])]
)
def test_an_answer_can_be_given_as_it_is_shown(published, name, shown):
    model = triptych.load(published(name))
    assert [triptych.lens(model, "one", answer=answer).contrast.names[0] for answer in shown] == shown


def test_the_likelier_spelling_is_followed_even_if_it_is_the_longer(published):
    model = triptych.load(published("gpt2"))
    (whole,), (first, *rest) = model.tokenizer.encode(["e", " breade"])
    answers = Answers.of_tokens(
        mock.Mock(wraps=model.tokenizer, unknown=None, encode=lambda _: [[first, *rest], [whole]])
    )
    with mock.patch("triptych.models.answers.logger.warning") as said:
        assert [answers.likeliest("e", torch.eye(999)[token]) for token in (whole, first)] == [whole, first]
    assert said.call_count == 1


def test_a_target_that_ends_in_a_space_has_written_the_word_mark(published):
    model = triptych.load(published("t5"))
    plain, spaced = (model.questions(["one"], target=target)[0].inputs[1][0].tolist() for target in ("eins", "eins "))
    assert spaced == [*plain, model.tokenizer.find("▁")]


def test_a_cut_input_is_reported_each_time_also_in_inference_mode(published):
    model = triptych.load(published("bert"))
    with torch.inference_mode():
        reports = [
            triptych.lens(model, "rain " * 50).report(),
            triptych.patch(model, "rain " * 50, "snow " * 50, parts="heads").report(),
        ]
    assert [report["cut"] for report in reports] == ["The input is cut: the model reads 38 of its tokens."] * 2


def test_a_hybrids_title_names_each_layers_mixer(published):
    assert (
        triptych.attend(with_core(published, mixer=["gla", "softmax"]), CLEAN).attention.model == "layers: gla, softmax"
    )


def test_a_classifiers_lens_is_its_head_on_each_layer(published):
    model, theirs = triptych.load(published("bert")), reference(published("bert"))
    states = theirs(*model.subject(CLEAN).inputs, output_hidden_states=True).hidden_states
    expected = theirs.classifier(theirs.bert.pooler(torch.cat(states)))
    assert_close(triptych.lens(model, CLEAN).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options", [*({"mixer": mixer} for mixer in MIXERS), {"norm_placement": "post"}, {"gated_output": True}], ids=str
)
def test_without_biases_the_shares_of_any_mixers_heads_add_up_to_the_answer(published, options):
    found = triptych.lens(with_core(published, bias=False, norm="rms", **options), CLEAN)
    assert_close(found.shares["heads"].sum(1), found.shares["attention"], atol=1e-4, rtol=1e-3)
    assert found.rest == pytest.approx(0, abs=1e-4)


def test_a_mixer_that_is_no_sum_over_its_heads_is_pointed_out(published):
    model = with_core(published)
    mixer = model.network.decoder.blocks[1].self_attention.sublayer
    mixer.output = nn.Sequential(mixer.output, nn.Softmax(-1))
    with mock.patch("triptych.inspection.lens.logger.warning") as said:
        triptych.lens(model, CLEAN)
    assert "decoder.1.attention is no sum over its heads" in said.call_args.args[0]


class LookingBack(nn.Module):
    def __init__(self, *offsets):
        super().__init__()
        self.offsets = offsets

    def forward(self, query, key, value, visibility: Visibility):
        places = torch.arange(query.shape[2])
        keys = torch.stack([(places - offset).clamp(min=0) for offset in self.offsets])
        return -nn.functional.one_hot(keys, len(places)).float() @ value


def test_heads_with_a_known_pattern_score_one_for_it_alone(published):
    model = with_core(published)
    tokens, period = model.repeated_tokens()
    assert torch.equal(tokens[:, 1 : 1 + period], tokens[:, 1 + period :])
    assert all(len(set(row)) == 1 + period for row in tokens.tolist())
    for block, offsets in zip(model.network.decoder.blocks, [(1, 0), (period, period - 1)], strict=True):
        block.self_attention.sublayer.step = LookingBack(*offsets)
    assert {name: scores.flatten().tolist() for name, scores in triptych.head_scores(model).items()} == {
        "previous_token": [1, 0, 0, 0],
        "duplicate_token": [0, 0, 1, 0],
        "induction": [0, 0, 0, 1],
    }


def test_heads_needs_no_data_for_the_patterns(published, trained, tmp_path):
    flags = ("--json", "--picture", tmp_path / "heads.png")
    (report,) = command("heads", published("gpt2"), *flags).objects
    expected = triptych.head_scores(triptych.load(published("gpt2")))
    assert [head["induction"] for head in report["heads"]] == expected["induction"].flatten().tolist()
    (alone,), (both,) = (command("heads", trained("language_model"), *flags, "--examples", n).objects for n in (0, 2))
    assert all(own.items() < whole.items() for own, whole in zip(alone["heads"], both["heads"], strict=True))
    assert "at least 1" in refusal("heads", trained("documents"), "--examples=0")
    assert "give --data.path" in refusal("heads", published("bert"))


def test_training_logs_the_head_scores(configs, tmp_path):
    flags = ("--panels.head_scores=true", "--trainer.max_epochs=1", "--run_dir", tmp_path / "run")
    assert "for language models" in refusal("train", "-c", configs["documents"], *flags)
    command("train", "-c", configs["language_model"], *flags)
    last = {name: value for row in logged(tmp_path / "run") for name, value in row.items() if value not in ("", None)}
    for name, scores in triptych.head_scores(triptych.load(tmp_path / "run")).items():
        found = [float(last[f"heads/{name}/{head}"]) for head in ("0.0", "0.1", "max")]
        assert found == pytest.approx([*scores[0].tolist(), float(scores.max())], abs=1e-5)


def two_inputs(task, model, folder):
    if task == "images":
        for colour in ("red", "blue"):
            tiny.picture(colour).save(folder / f"{colour}.png")
        return folder / "red.png", folder / "blue.png"
    if task == "probes":
        words = model.description.probe.vocabulary
        return " ".join([words[0], words[1], words[0]]), " ".join([words[0], words[2], words[0]])
    return {"documents": ("rain storm", "bread soup")}.get(task, ("one two three", "one five three"))


@pytest.mark.parametrize("task", [*tiny.TASKS, "probes"])
def test_the_commands_work_for_every_task(trained, tmp_path, task):
    run = shutil.copytree(trained(task), tmp_path / "run")
    inputs = two_inputs(task, triptych.load(run), tmp_path)
    (whole,) = command("patch", run, *inputs, "--parts=Residual", "--span=1000", "--json").objects
    # With every token of the input taken from the clean one, the result is the clean one's.
    assert sum(next(iter(whole["restored"].values()))["shares"][0]) == pytest.approx(1, abs=1e-3)
    assert "restored" in command("patch", run, *inputs, "-o", tmp_path / "patch.png").out
    assert "Direct shares" in command("lens", run, inputs[0], "--output", tmp_path / "lens.png").out
    assert min(Image.open(tmp_path / name).width for name in ("patch.png", "lens.png")) > 300
    (report,) = command("lens", run, inputs[0], "--json").objects
    assert (report["layers"][-1]["rank"], report["layers"][-1]["leading"][0]["answer"]) == (1, report["answer"])
    assert math.isclose(report["layers"][-1]["contrast"], report["direct"]["total"])


def test_the_lens_ends_at_a_classifiers_calibrated_prediction(trained):
    model = triptych.load(trained("documents"))
    last = triptych.lens(model, "rain and soup").report()["layers"][-1]
    assert tuple(last["leading"][0].values()) == pytest.approx(tuple(model(["rain and soup"])[0].values()))


def test_options_for_the_input_and_the_answer_are_used(published, tmp_path):
    (tmp_path / "a.txt").write_text("one two", encoding="utf-16-le")
    flags = ("--encoding=utf-16-le", "--prefix=four", "--target=eins", "--answer=zwei", "--against=vier", "--json")
    options = {"prefix": "four", "target": "eins", "answer": "zwei", "against": "vier"}
    model = triptych.load(published("t5"))
    (lens,) = command("lens", published("t5"), tmp_path / "a.txt", *flags).objects
    (patched,) = command("patch", published("t5"), tmp_path / "a.txt", "one four", *flags).objects
    assert lens == triptych.lens(model, "one two", **options).report()
    assert patched["clean"] == pytest.approx(lens["direct"]["total"], abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rain", "rain and snow"], "these inputs have 3 and 5"),
        (["rain", "RAIN"], "the same one"),
        (["rain", "snow", "--answer=music"], "'music' is not among"),
        (["rain", "snow", "--answer=food", "--against=food"], "Both answers"),
        (["rain", "snow", "--parts=mlp"], "The parts are"),
        (["rain", "snow", "--span=0"], "at least 1"),
        (["rain", "snow", "--span=2", "--parts=heads"], "patched at all of them"),
        (["rain", "snow", "--target=Regen"], "does not apply"),
        (["rain", "snow", "-o", "a.html"], "must end in"),
        (["-", "-"], "Only one input"),
    ],
)
def test_patch_refuses(published, arguments, message):
    assert message in refusal("patch", published("bert"), *arguments)
