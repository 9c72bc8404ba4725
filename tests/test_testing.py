import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tests.support.commands import ROOT
from tests.support.no_gpu import wrong_gradient
from triptych._support.hardware import tf32
from triptych.core import CoreConfig, MultiHeadMixer, Recurrence, Stack, add_loss, attend
from triptych.core.steps import SoftmaxAttention
from triptych.testing import check_attention, network_leaks

EVERYTHING = CoreConfig(width=32, heads=4, window=4, positions="alibi")


def forgetting(**ignored):
    class Forgetful(SoftmaxAttention):
        def forward(self, query, key, value, visibility):
            return attend(query, key, value, replace(visibility, **ignored))

    return Forgetful


class TopLeftCausal(SoftmaxAttention):
    def forward(self, query, key, value, visibility):
        if visibility.causal:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return attend(query, key, value, visibility)


class Textbook(SoftmaxAttention):
    def forward(self, query, key, value, visibility):
        return (query @ key.mT + visibility.as_scores(query, key)).softmax(-1) @ value


class SlowLeak(SoftmaxAttention):
    """Its leak starts at zero, and would open in training."""

    def __init__(self, core):
        super().__init__(core)
        self.mix = torch.nn.Parameter(torch.zeros(()))

    def forward(self, query, key, value, visibility):
        leak = self.mix * value.mean(2, keepdim=True) if visibility.causal else 0
        return attend(query, key, value, visibility)[0] + leak


@pytest.mark.parametrize("attention", [SoftmaxAttention, f"{ROOT}/examples/sink_attention.py:SinkAttention"])
def test_sound_attention_passes(attention):
    assert check_attention(attention, core=replace(EVERYTHING, attention_dropout=0.2), length=70) is None


@pytest.mark.parametrize(
    ("attention", "broken"),
    [
        (forgetting(causal=False), ["causality"]),
        (SlowLeak, ["causality"]),
        (forgetting(key_mask=None), ["padding invariance", "empty rows"]),
        (TopLeftCausal, ["cached decoding"]),
        (Textbook, ["empty rows"]),
        (forgetting(window=None), ["window"]),
        (forgetting(position_bias=None), ["position bias"]),
    ],
)
def test_it_names_exactly_the_invariants_that_break(attention, broken):
    with pytest.raises(AssertionError) as error:
        check_attention(attention, core=EVERYTHING, length=20)
    assert [line[2:].split(":")[0] for line in str(error.value).splitlines()[1:]] == broken


def test_a_step_must_honour_a_score_bias_only_under_a_mixer_that_adds_one():
    gated = CoreConfig(width=32, heads=4, mixer="forgetting")
    with pytest.raises(AssertionError, match="score bias: it is ignored"):
        check_attention(forgetting(score_bias=None), core=gated, length=20)
    assert check_attention(forgetting(score_bias=None), core=EVERYTHING, length=20) is None
    assert check_attention(forgetting(position_bias=None), core=gated, length=20) is None


def test_an_encoder_need_not_be_causal():
    assert check_attention(forgetting(causal=False), kinds=["encoder"], length=20) is None


def test_a_mistyped_kind_never_passes_for_want_of_checks():
    with pytest.raises(AssertionError, match="padding"):
        check_attention(forgetting(key_mask=None), kinds="encoder", length=20)
    with pytest.raises(ValueError, match="encodr"):
        check_attention(SoftmaxAttention, kinds=["encodr"])


def leaking(where, when=lambda step, value: True):
    class Leaky(SoftmaxAttention):
        def forward(self, query, key, value, visibility):
            output = super().forward(query, key, value, visibility)[0]
            following = F.pad(value[:, :, 1:], (0, 0, 0, 1)).detach() * where(torch.arange(key.shape[2]))[:, None]
            return output + following[:, :, -query.shape[2] :] if visibility.causal and when(self, value) else output

    return Leaky


LEAKS = {
    "late": leaking(lambda place: place >= 256),
    "at one position": leaking(lambda place: place == 201),
    "at one position in training": leaking(lambda place: place == 41, lambda step, _: step.training),
    "in evaluation": leaking(lambda place: place == 3, lambda step, _: not step.training),
    "with gradients": leaking(lambda place: place == 9, lambda _, value: value.requires_grad),
    "at one length": leaking(lambda place: place == 77, lambda _, value: value.shape[2] == 280),
}


class Noisy(SoftmaxAttention):
    """Right, though it draws from three generators and keeps a running mean of earlier batches."""

    def __init__(self, core):
        super().__init__(core)
        self.register_buffer("mean", torch.zeros(()))
        self.calls = 0

    def forward(self, query, key, value, visibility):
        if self.training:
            self.calls += 1
            query = query * random.uniform(0.5, 1) / self.calls + torch.randn_like(query) - self.mean.clone()
            self.mean.add_(key.detach().mean())
        return super().forward(query, key, value, visibility)


class OwnGenerator(SoftmaxAttention):
    def __init__(self, core):
        super().__init__(core)
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, query, key, value, visibility):
        noise = torch.randn(query.shape, generator=self.generator).to(query)
        return super().forward(query + noise * self.training, key, value, visibility)


class NormalisedKeys(SoftmaxAttention):
    def forward(self, query, key, value, visibility):
        return attend(query, F.batch_norm(key, None, None, training=True) if self.training else key, value, visibility)


class InfiniteSlope(SoftmaxAttention):
    def forward(self, query, key, value, visibility):
        return attend(query + (query * 0).sqrt(), key, value, visibility)


class OnlyFp32(SoftmaxAttention):
    def forward(self, query, key, value, visibility):
        return attend(query @ torch.eye(query.shape[-1], dtype=torch.float32), key, value, visibility)


class OverflowsInBf16(SoftmaxAttention):
    def forward(self, query, key, value, visibility):
        return attend(query, key, value, visibility)[0] / (query.new_ones(()) + 1e-3 - 1)


def decoder_with(kind, **settings):
    core = CoreConfig(width=16, heads=2, layers=2, **settings)
    stack = Stack(core, cross=True)
    stack.blocks[1].self_attention.sublayer.step = kind(core)
    return stack


@pytest.mark.parametrize("name", LEAKS)
def test_the_checker_and_the_network_test_each_find_a_hidden_leak(name):
    with pytest.raises(AssertionError, match="causality: a later token"):
        check_attention(LEAKS[name], core=CoreConfig(width=8, heads=1), kinds=["decoder"], length=280)
    assert len(network_leaks(decoder_with(LEAKS[name]), 280)) == 1


@pytest.mark.parametrize(
    ("attention", "broken"),
    [
        (NormalisedKeys, ["batch independence", "padding invariance", "causality"]),
        (InfiniteSlope, ["gradients"]),
        (OverflowsInBf16, ["bf16"]),
    ],
)
def test_faults_of_training_and_precision_are_named(attention, broken):
    with pytest.raises(AssertionError) as error:
        check_attention(attention, length=20)
    assert [line[2:].split(":")[0] for line in str(error.value).splitlines()[1:]] == broken


@pytest.mark.parametrize("attention", [Noisy, OwnGenerator])
def test_randomness_raises_no_false_alarm_and_the_network_is_left_alone(attention):
    assert check_attention(attention, core=EVERYTHING, length=20) is None
    stack = decoder_with(attention, attention_dropout=0.3, stochastic_depth=0.3)
    before = {name: value.clone() for name, value in stack.state_dict().items()}, torch.get_rng_state()
    python = random.getstate()
    assert network_leaks(stack, 20) == []
    torch.testing.assert_close((dict(stack.state_dict()), torch.get_rng_state()), before, rtol=0, atol=0)
    assert (random.getstate(), all(module.training for module in stack.modules())) == (python, True)


def test_a_leak_outside_the_attention_is_found():
    stack = decoder_with(SoftmaxAttention)
    stack.blocks[0].feedforward.sublayer.register_forward_hook(lambda _, inputs, output: output + output.mean(1, True))
    assert network_leaks(stack, 20)


@pytest.mark.parametrize("positions", ["none", "rotary", "alibi", "relative"])
@pytest.mark.parametrize("window", [None, 3])
def test_no_built_in_variant_leaks(positions, window):
    stack = decoder_with(SoftmaxAttention, positions=positions, window=window, attention_dropout=0.1, gated_output=True)
    assert network_leaks(stack, 270) == []


@pytest.mark.parametrize(
    ("right", "wrong", "broken"),
    [
        ("weights.tril()", "weights.tril(1)", "causality"),
        ("visibility.without_padding(key)", "key", "padding invariance"),
        ("kept(place + 1)", "kept(place)", "cached decoding"),
        ("kept(length) * memory", "memory", "cached decoding"),
        ("visibility, start)", "visibility, 0)", "cached decoding"),
        (" if visibility.causal else weights", "", "both ways"),
        ('("rotary",)', '("rotary", "window")', "window"),
        ('("rotary",)', '("rotary", "position_bias")', "honours"),
        ('("rotary",)', '("rotary", "qk_norm")', "honours"),
        ("if state is not None:", "if state is not None and (state or length > 1):", "cached decoding"),
        ("else weights)", "else weights.tril(1))", "both ways"),
        (
            "    def forward",
            "    def select_rows(self, state, rows):\n        pass\n\n    def forward",
            "rows of the state",
        ),
    ],
)
def test_a_fault_in_a_mixer_is_named(tmp_path, right, wrong, broken):
    (tmp_path / "mine.py").write_text((ROOT / "examples" / "retention.py").read_text().replace(right, wrong))
    with pytest.raises(AssertionError, match=f"- {broken}"):
        check_attention(f"{tmp_path / 'mine.py'}:Retention", length=12)


def findings(attention, *arguments, **named):
    with pytest.raises(AssertionError) as error:
        check_attention(attention, *arguments, **{"length": 12} | named)
    return str(error.value).splitlines()


class Gated(MultiHeadMixer):
    """Linear attention with a forget gate. `log_decay` plants a fault in that gate."""

    def __init__(self, core, kind, layer, log_decay=F.logsigmoid):
        super().__init__(core, kind, layer)
        self.forget, self.log_decay = torch.nn.Linear(core.width, core.heads), log_decay

    def build_step(self, config):
        return Recurrence(config)

    def forward(self, x, visibility, *, state=None):
        query, key, value = (self.split(layer(x)) for layer in (self.query, self.key, self.value))
        log_decay = self.log_decay(self.forget(x).mT[..., None])
        return self.merge(self.step(query, key, value, visibility, log_decay, None, state), x)

    def slow(self, x, visibility):
        query, key, value = (self.split(layer(x)) for layer in (self.query, self.key, self.value))
        kept, output = self.forget(x).sigmoid().mT, torch.zeros_like(value)
        for order in [range(x.shape[1])] + [range(x.shape[1])[::-1]] * (not visibility.causal):
            memory = 0
            for t in order:
                memory = kept[:, :, t, None, None] * memory + key[:, :, t, :, None] * value[:, :, t, None]
                output[:, :, t] += (query[:, :, t, :, None] * memory).sum(-2)
        return self.merge(output, x)


@pytest.mark.parametrize("log_decay", [lambda logits: None, lambda logits: F.logsigmoid(logits.round())])
def test_a_gate_that_gets_no_gradient_is_named(log_decay):
    assert findings(Gated, {"log_decay": log_decay}, kinds="decoder")[1:] == [
        "- unused weights: a weight that gets no gradient never learns ('forget.weight' and 'forget.bias')"
    ]


def test_an_unused_part_of_a_fused_projection_is_named():
    class Fused(Gated):
        def __init__(self, core, kind, layer):
            super().__init__(core, kind, layer, lambda both: F.logsigmoid(both[:, : core.heads]))
            self.forget = torch.nn.Linear(core.width, 2 * core.heads)

    assert "('forget.weight in 4 of its 8 rows, from row 4')" in findings(Fused, kinds="decoder", length=20)[1]


def test_a_weight_that_is_frozen_or_seldom_used_is_not_called_unused():
    class Seldom(SoftmaxAttention):
        def __init__(self, core):
            super().__init__(core)
            self.causal, self.long, self.patches, self.penalised, self.idle = map(torch.nn.Parameter, torch.ones(5))
            self.frozen = torch.nn.Parameter(torch.ones(()), requires_grad=False)

        def forward(self, query, key, value, visibility):
            add_loss("penalty", self.penalised.square())
            scale = (self.causal if visibility.causal else 1) * (self.patches if visibility.grid else 1)
            far = self.long * (torch.arange(key.shape[2]) > 15)[:, None].to(value.dtype)
            return attend(query * scale, key, value * (1 + far), visibility)

    assert findings(Seldom, length=20)[1:] == ["- unused weights: a weight that gets no gradient never learns ('idle')"]


@pytest.mark.parametrize("log_decay", [torch.sigmoid, F.softplus])
def test_a_decay_in_place_of_its_logarithm_is_refused(log_decay):
    (refusal,) = findings(Gated, {"log_decay": log_decay})
    assert refusal.startswith("Gated: A log_decay reaches")


def test_a_weight_that_is_itself_a_log_decay_is_not_refused_for_the_checkers_noise():
    class Fixed(Gated):
        def __init__(self, core, kind, layer):
            super().__init__(core, kind, layer, lambda logits: logits)
            torch.nn.init.zeros_(self.forget.weight.requires_grad_(False))
            torch.nn.init.constant_(self.forget.bias, -0.001)

    assert check_attention(Fixed, length=12, kinds="decoder") is None


def test_a_mixer_and_a_step_with_dropout_agree_with_their_slow_forms():
    def textbook(step, query, key, value, visibility):
        return (query @ key.mT / 8**0.5 + visibility.as_scores(query, key)).softmax(-1) @ value

    assert check_attention(Gated, reference=Gated.slow, length=40) is None
    core = CoreConfig(width=32, heads=4, attention_dropout=0.2)
    assert check_attention(SoftmaxAttention, core=core, reference=textbook, length=12) is None
    assert "the output differs" in findings(SoftmaxAttention, core=replace(core, heads=2), reference=textbook)[1]


@pytest.mark.parametrize(
    ("log_decay", "differing"),
    [
        (lambda logits: F.logsigmoid(-logits), "the output"),
        (lambda logits: wrong_gradient(F.logsigmoid(logits)), "the gradient of x"),
    ],
)
def test_a_fault_that_keeps_every_invariant_differs_from_the_reference(log_decay, differing):
    _, finding = findings(Gated, {"log_decay": log_decay}, reference=Gated.slow, kinds="decoder")
    assert finding.startswith(f"- reference: it must agree with your slow form ({differing} differs")


@pytest.mark.parametrize("reference", [lambda mixer, x, visibility: None, lambda x, visibility: x])
def test_a_faulty_reference_is_not_blamed_on_the_mixer(reference):
    (refusal,) = findings(Gated, reference=reference, length=12)
    assert refusal.startswith("reference must")


@pytest.mark.parametrize(
    ("right", "wrong", "crash", "when"),
    [
        ("query @ key.mT *", "query @ key *", "RuntimeError at {}, `weights = query @ key *", "batch"),
        ('state.get("memory", value', 'state["memory"] + (value', "KeyError at {}, `memory =", "cached"),
    ],
)
def test_a_crash_is_reported_once_with_its_line_and_as_no_broken_invariant(tmp_path, right, wrong, crash, when):
    source = (ROOT / "examples" / "retention.py").read_text()
    (tmp_path / "mine.py").write_text(source.replace(right, wrong))
    line = source[: source.index(right)].count("\n") + 1
    heading, finding = findings(f"{tmp_path / 'mine.py'}:Retention", length=20)
    assert heading == "Retention crashes with:"
    assert finding.startswith(f"- {crash.format(f'mine.py:{line}')}")
    assert f"while checking {when}" in finding


def test_a_crash_in_bf16_names_the_precision_and_hides_no_leak():
    class Both(OnlyFp32):
        def forward(self, query, key, value, visibility):
            return super().forward(query, key, value, replace(visibility, causal=False))

    breaks, leak, crashes, crash = findings(Both)
    assert (breaks, leak[:11], crashes) == ("Both breaks:", "- causality", "Both crashes with:")
    assert "torch.eye(query.shape[-1], dtype=torch.float32)" in crash
    assert "under bf16-true" in crash


class TensorCores(TorchFunctionMode):
    """Rounds the factors of a product to TF32's ten bits whenever torch's switch would let a GPU do so."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("matmul", "linear") and torch.backends.cuda.matmul.fp32_precision == "tf32":
            rounded = [((x.detach().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32) for x in args[:2]]
            args = (*rounded, *args[2:])
        return func(*args, **kwargs or {})


def test_tf32_does_not_make_a_correct_mixer_seem_to_leak():
    stacks = [Stack(CoreConfig(width=32, heads=2, layers=2, mixer="gla"), decoder=True) for _ in range(4)]
    with tf32(True), TensorCores():
        assert [leak for stack in stacks for leak in network_leaks(stack, 24)] == []
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
