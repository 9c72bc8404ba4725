"""Each mixer against its paper's formula, written as a plain loop, and against what every mixer must keep to."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import triptych
from tests.support.commands import ROOT
from tests.support.tiny import scrambled
from triptych import InputError
from triptych.core import CoreConfig, KeyValueCache, ShortConvolution, Stack, State, Visibility, capture_attention
from triptych.core.config import CustomAttention
from triptych.core.mixers import MIXERS, build_mixer
from triptych.core.mixers.recurrence import chunked, stepwise
from triptych.testing import check_attention

SMALL = CoreConfig(width=16, heads=2, layers=2, feedforward=12, dropout=0)
CAUSAL = Visibility(causal=True)
RETENTION = f"{ROOT / 'examples' / 'retention.py'}:Retention"
RECURRENT = ["linear", "gla", "mamba2", "delta", "gated_delta", "kda", "delta_product"]


def by_head(x, heads=2):
    """(tokens, width) → (heads, tokens, head width)."""
    return x.unflatten(-1, (heads, -1)).transpose(0, 1)


def joined(heads):
    return torch.cat(list(heads), dim=-1)


def projections(mixer, x):
    return zip(*(by_head(part(x)) for part in (mixer.query, mixer.key, mixer.value)), strict=True)


def convolved(convolution, x, causal):
    reach, rows = convolution.size - 1, []
    for t in range(len(x)):
        near = range(max(0, t - reach), t + 1 if causal else min(len(x), t + reach + 1))
        rows.append(sum(convolution.weight[:, s - t + reach] * x[s] for s in near))
    return torch.stack(rows) + (0 if convolution.bias is None else convolution.bias)


def scanned(query, update, causal):
    """`update` takes the memory and a token's place, and gives the next memory."""
    output = 0
    for order in [range(len(query))] + [range(len(query))[::-1]] * (not causal):
        memory, rows = None, {}
        for t in order:
            memory = update(memory, t)
            rows[t] = query[t] @ memory
        output = output + torch.stack([rows[t] for t in range(len(query))])
    return output


def weighted(weigh, query, key, value, causal):
    """`weigh` takes a query's place, and its scores with the keys that it sees."""
    seen = [t + 1 if causal else len(key) for t in range(len(query))]
    return torch.stack([weigh(t, key[:n] @ query[t] / len(query[t]) ** 0.5) @ value[:n] for t, n in enumerate(seen)])


def none(mixer, x, causal):
    return mixer.output(mixer.value(x))


def linear(mixer, x, causal):
    heads = [
        weighted(lambda _, scores: scores / scores.sum(), F.elu(query) + 1, F.elu(key) + 1, value, causal)
        for query, key, value in projections(mixer, x)
    ]
    return mixer.output(joined(heads))


def gla(mixer, x, causal):
    def head(query, key, value, gate):
        def update(memory, t):
            return torch.outer(key[t], value[t]) + (0 if memory is None else gate[t].diag() @ memory)

        return mixer.norm(scanned(query / 8**0.5, update, causal))

    gates = by_head(mixer.forget(x).sigmoid() ** (1 / 16))
    heads = [head(*parts, gate) for parts, gate in zip(projections(mixer, x), gates, strict=True)]
    return mixer.output(joined(heads) * F.silu(mixer.swish(x)))


def decays(mixer, x):
    steps = F.softplus(mixer.time_step(x) + mixer.decay.step_bias)
    return (-mixer.decay.log_rate.exp() * steps).exp().T, steps.T


def mamba2(mixer, x, causal):
    values, b, c = F.silu(convolved(mixer.convolution, mixer.input(x), causal)).split(mixer.widths, dim=-1)

    def head(value, kept, step, skip):
        def update(memory, t):
            return step[t] * torch.outer(b[t], value[t]) + (0 if memory is None else kept[t] * memory)

        return scanned(c, update, causal) + skip * value

    heads = map(head, by_head(values), *decays(mixer, x), mixer.step.skip)
    return mixer.output(mixer.norm(joined(heads) * F.silu(mixer.swish(x))))


def delta(mixer, x, causal):
    def head(query, key, value, beta, kept):
        query, key = unit(query), unit(key)

        def update(memory, t):
            reflection = torch.eye(8) - beta[t] * torch.outer(key[t], key[t])
            return beta[t] * torch.outer(key[t], value[t]) + (0 if memory is None else kept[t] * reflection @ memory)

        return mixer.norm(scanned(query / 8**0.5, update, causal))

    parts = F.silu(convolved(mixer.convolution, joined([mixer.query(x), mixer.key(x), mixer.value(x)]), causal))
    is_gated, betas = hasattr(mixer, "decay"), mixer.max_beta * mixer.beta(x).sigmoid().T
    kept = decays(mixer, x)[0] if is_gated else torch.ones_like(betas)
    output = joined(map(head, *map(by_head, parts.chunk(3, dim=-1)), betas, kept))
    return mixer.output(output * F.silu(mixer.swish(x)) if is_gated else output)


def unit(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def corrected(memory, key, value, beta):
    written = beta * torch.outer(key, value)
    return written if memory is None else (torch.eye(8) - beta * torch.outer(key, key)) @ memory + written


def kda(mixer, x, causal):
    def head(query, key, value, beta, steps, rate):
        kept = (-rate * steps).clamp(min=-4).exp()

        def update(memory, t):
            return corrected(None if memory is None else kept[t].diag() @ memory, unit(key[t]), value[t], beta[t])

        return mixer.norm(scanned(unit(query) / 8**0.5, update, causal))

    parts = F.silu(convolved(mixer.convolution, joined([mixer.query(x), mixer.key(x), mixer.value(x)]), causal))
    steps, betas = by_head(F.softplus(mixer.time_step(x) + mixer.decay.step_bias)), mixer.beta(x).sigmoid().T
    heads = map(head, *map(by_head, parts.chunk(3, dim=-1)), betas, steps, mixer.decay.log_rate.exp())
    return mixer.output(joined(heads) * mixer.output_gate(x).sigmoid())


def delta_product(mixer, x, causal):
    def head(betas, query, first_key, first_value, second_key, second_value):
        def update(memory, t):
            memory = corrected(memory, unit(first_key[t]), first_value[t], betas[t, 0])
            return corrected(memory, unit(second_key[t]), second_value[t], betas[t, 1])

        return mixer.norm(scanned(unit(query) / 8**0.5, update, causal))

    projected = joined(layer(x) for layer in (mixer.query, mixer.key, mixer.value, *mixer.later_steps))
    parts = F.silu(convolved(mixer.convolution, projected, causal)).chunk(5, dim=-1)
    return mixer.output(joined(map(head, by_head(2 * mixer.beta(x).sigmoid()), *map(by_head, parts))))


def latent(mixer, x, causal):
    keys, values = by_head(mixer.expand(mixer.norm(mixer.compress(x)))).chunk(2, dim=-1)
    parts = zip(by_head(mixer.query(x)), keys, values, strict=True)
    return mixer.output(joined(weighted(lambda _, scores: scores.softmax(0), *part, causal) for part in parts))


def differential(mixer, x, causal):
    start = 0.8 - 0.6 * math.exp(-0.3 * mixer.layer)
    (q1, q2), (k1, k2) = mixer.step.lambdas
    first, second = (
        weighted(lambda _, scores: scores.softmax(0), query, key, mixer.value(x), causal)
        for query, key, _ in projections(mixer, x)
    )
    difference = first - ((q1 @ k1).exp() - (q2 @ k2).exp() + start) * second
    return mixer.output((1 - start) * F.rms_norm(difference, [16], eps=1e-5))


def forgetting(mixer, x, causal):
    def head(query, key, value, gates):
        def weigh(t, scores):
            between = torch.stack([gates[min(s, t) + 1 : max(s, t) + 1].prod() for s in range(len(scores))])
            return F.normalize(scores.exp() * between, p=1, dim=0)

        return weighted(weigh, query, key, value, causal)

    gates = mixer.forget(x).sigmoid().T
    return mixer.output(joined(head(*parts, gate) for parts, gate in zip(projections(mixer, x), gates, strict=True)))


def sigmoid(mixer, x, causal):
    def weigh(_, scores):
        return (scores - math.log(len(scores))).sigmoid()

    return mixer.output(joined(weighted(weigh, *parts, causal) for parts in projections(mixer, x)))


FORMULAS = {f.__name__: f for f in (none, linear, gla, mamba2, delta, latent, differential, forgetting, sigmoid)}
FORMULAS |= {"gated_delta": delta, "kda": kda, "delta_product": delta_product}


def outputs_and_gradients(module, function, x):
    output = function(x := x.clone().requires_grad_())
    return [output, *torch.autograd.grad(output.sin().mean(-2).sum(), [x, *module.parameters()])]


@pytest.mark.parametrize("kind", ["decoder", "encoder"])
@pytest.mark.parametrize("name", sorted(MIXERS.keys() - {"softmax"}))
def test_a_mixer_follows_its_formula_in_output_and_gradients(name, kind):
    args = {"max_beta": 2} if "delta" in name else {}
    mixer = scrambled(build_mixer(replace(SMALL, mixer=name, mixer_args=args), kind, 1), 0.2)
    x, causal = torch.randn(37, 16), kind == "decoder"
    found = outputs_and_gradients(mixer, lambda x: mixer(x[None], Visibility(causal=causal))[0], x)
    wanted = outputs_and_gradients(mixer.double(), lambda x: FORMULAS[name](mixer, x, causal), x.double())
    assert_close(found, wanted, atol=1e-4, rtol=0, check_dtype=False)


@pytest.mark.parametrize("name", [*MIXERS, RETENTION], ids=lambda name: name.rpartition(":")[2])
def test_a_mixer_passes_the_checker(name):
    check_attention(name, core=SMALL, length=12)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MIXERS, RETENTION], ids=lambda name: name.rpartition(":")[2])
def test_a_mixer_passes_the_checker_at_its_full_length_and_with_every_option_that_it_honours(name):
    options = {"key_value_heads": 2, "qk_norm": True, "gated_output": True, "attention_sinks": True, "score_cap": 2}
    check_attention(name, core=CoreConfig(width=32, heads=4, positions="rotary", **options))


def recurrence_inputs(length, decay_width, has_beta, fastest=-4.0):
    query, key, value = torch.randn(3, 1, 2, length, 8)
    # Most tokens keep nearly all, and a few forget at the fastest rate.
    log_decay = fastest * torch.rand(1, 2, length, decay_width) ** 8 if decay_width else None
    beta = 2 * torch.rand(1, 2, length, 1) if has_beta else None
    return query, F.normalize(key, dim=-1), value, log_decay, beta, torch.randn(1, 2, 8, 8)


@pytest.mark.parametrize("length", [2, 32, 33, 101])
@pytest.mark.parametrize(("decay_width", "has_beta"), list(itertools.product([0, 1, 8], [False, True])))
def test_the_chunked_recurrence_matches_the_token_loop(length, decay_width, has_beta):
    inputs = [x if x is None else x.requires_grad_() for x in recurrence_inputs(length, decay_width, has_beta)]
    results = []
    for scan in (chunked, stepwise):
        output, memory = scan(*inputs)
        loss = output.sin().sum() + memory.sin().sum()
        results.append([output, memory, *torch.autograd.grad(loss, [x for x in inputs if x is not None])])
    assert_close(*results, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("decay_width", "log_decay"), [(1, -1e4), (1, -1e-7), (8, -4.0), (8, -1e4), (8, -1e-7), (1, 0.01)]
)
def test_the_fastest_and_slowest_decays_lose_nothing(decay_width, log_decay):
    query, key, value, decay, _, memory = recurrence_inputs(96, decay_width, has_beta=False)
    decay = torch.full_like(decay, log_decay).requires_grad_()
    found, wanted = (scan(5 * query, 5 * key, value, decay, None, memory)[0] for scan in (chunked, stepwise))
    assert_close(found, wanted, atol=1e-3, rtol=1e-4)
    assert torch.autograd.grad(found.sum(), decay)[0].isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*RECURRENT, "forgetting"])
def test_decays_are_stable_over_16000_tokens_and_in_bf16(name):
    core = replace(SMALL, mixer=name, mixer_args={"max_beta": 2} if "delta" in name else {})
    mixer, x = scrambled(build_mixer(core, "decoder", 0), 0.2), torch.randn(1, 16_000, 16)
    exact = build_mixer(replace(core, backend="explicit" if name in RECURRENT else "auto"), "decoder", 0).double()
    exact.load_state_dict(mixer.state_dict())
    with torch.no_grad():
        wanted = exact(x.double(), CAUSAL)
        assert_close(mixer(x, CAUSAL), wanted, atol=1e-4, rtol=1e-4, check_dtype=False)
        with torch.autocast("cpu", torch.bfloat16):
            mixed = mixer(x, CAUSAL)
        rounded = mixer.bfloat16()(x.bfloat16(), CAUSAL)
    for found in (mixed, rounded):
        early, late = (
            (found - wanted)[:, part].norm() / wanted[:, part].norm() for part in (slice(999), slice(-999, None))
        )
        assert late < min(0.05, 2 * early)
    if name in RECURRENT:
        gradients = outputs_and_gradients(mixer, lambda x: mixer(x, CAUSAL), x.bfloat16())
        assert all(gradient.isfinite().all() for gradient in gradients)


def state_bytes(name, tokens, **settings):
    stack, cache = Stack(replace(SMALL, mixer=name, positions="rotary", **settings), decoder=True), KeyValueCache()
    with torch.no_grad():
        for part in torch.randn(1, tokens, 16).tensor_split([tokens - 1], dim=1):
            stack(part, CAUSAL, cache=cache)
    return sum(held.untyped_storage().nbytes() for state in cache.states.values() for held in state.values())


@pytest.mark.parametrize("name", [*RECURRENT, RETENTION], ids=lambda name: name.rpartition(":")[2])
def test_a_recurrent_mixer_decodes_in_constant_memory(name):
    assert state_bytes(name, 500, short_convolution=4) == state_bytes(name, 10, short_convolution=4) > 0


def test_latent_attention_caches_only_the_latent_and_the_rotary_key():
    assert state_bytes("latent", 50, mixer_args={"latent_width": 4}) / state_bytes("softmax", 50) == (4 + 4) / (16 + 16)


@pytest.mark.parametrize("name", MIXERS)
def test_a_stack_decodes_as_it_trains_and_ignores_padding(name):
    core = replace(SMALL, mixer=[name, "softmax"], positions="rotary", window=[None, 2], short_convolution=3)
    decoder, cache = scrambled(Stack(core, cross=True), 0.2), KeyValueCache()
    x, memory, rows = torch.randn(3, 9, 16), torch.randn(3, 4, 16), torch.tensor([2, 2, 0])
    with torch.no_grad():
        decoder(x[:, :5], CAUSAL, memory, None, cache)
        cache.select(rows)
        cache.select_memories(rows)
        steps = [decoder(token, CAUSAL, memory[rows], None, cache) for token in x[rows, 5:].split(1, dim=1)]
    assert_close(torch.cat(steps, dim=1), decoder(x, CAUSAL, memory)[rows, 5:], atol=1e-4, rtol=1e-4)
    encoder = scrambled(Stack(core), 0.2)
    padded = encoder(x, Visibility(torch.arange(9) < torch.tensor([[9], [5], [1]])))
    for row, length in enumerate([9, 5, 1]):
        assert_close(padded[row, :length], encoder(x[None, row, :length])[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MIXERS)
def test_every_mixer_has_weights_to_look_at_and_only_the_control_mixes_nothing(name):
    stack = scrambled(Stack(replace(SMALL, mixer=name, layers=1), decoder=True), 0.2)
    with capture_attention(stack) as captured:
        stack(torch.randn(1, 11, 16), CAUSAL)
    ((weights,),) = captured.values()
    assert weights.shape == (1, 2, 11, 11)
    assert weights.triu(1).eq(0).all()
    assert weights.tril(-1).any() == (name != "none")


def test_a_tokens_weight_in_delta_product_is_the_sum_over_its_values():
    mixer = scrambled(build_mixer(replace(SMALL, mixer="delta_product"), "decoder", 0), 0.2)
    query, key, value = torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 16) / 3, torch.randn(1, 2, 5, 8)
    with capture_attention(mixer) as captured:
        output = mixer.step(query, key, value.repeat(1, 1, 1, 2), CAUSAL, torch.rand(1, 2, 5, 2), None)
    assert_close(captured[""][0] @ value, output, atol=1e-4, rtol=1e-4)


def test_softmax_in_disguise_starts_as_softmax_and_differs_only_by_rounding():
    disguise = CustomAttention(source=f"{ROOT / 'examples' / 'softmax_in_disguise.py'}:SoftmaxInDisguise")
    x, outputs = torch.randn(2, 20, 16), []
    for core in (SMALL, replace(SMALL, attention=disguise)):
        torch.manual_seed(0)
        outputs.append(Stack(replace(core, attention_dropout=0.1), decoder=True)(x, CAUSAL))
    assert_close(*outputs)
    assert not torch.equal(*outputs)
    check_attention(disguise.source, core=replace(SMALL, window=3, positions="alibi"), length=12)


def test_a_pattern_repeats_over_the_layers():
    stack = Stack(replace(SMALL, layers=4, mixer=["gla", "none", "softmax"]), cross=True)
    kinds = [type(block.self_attention.sublayer) for block in stack.blocks]
    assert kinds == [MIXERS[name] for name in ("gla", "none", "softmax", "gla")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mixer": "mamba"}, "takes softmax.*not 'mamba'"),
        ({"mixer": "gla", "window": 3}, "gla cannot honour model.core.window 3"),
        ({"mixer": ["gla", "softmax"], "window": 3}, "gla cannot honour model.core.window 3"),
        ({"mixer": "mamba2", "positions": "alibi"}, "mamba2 cannot honour model.core.positions alibi"),
        ({"mixer": ["delta", "none"], "qk_norm": True}, "delta cannot honour model.core.qk_norm"),
        ({"mixer": "sigmoid", "attention_sinks": True}, "sigmoid cannot honour model.core.attention_sinks"),
        ({"mixer": "gla", "mixer_args": {"max_beta": 2}}, "max_beta is no argument of 'gla'"),
        ({"mixer_args": {"max_beta": 2}}, "max_beta is no argument of 'softmax'"),
        ({"mixer": "delta", "mixer_args": {"max_beta": 3}}, "at most 2"),
        ({"mixer": "delta_product", "mixer_args": {"householder_steps": 0}}, "householder_steps must be a whole"),
        ({"mixer": "differential", "heads": 1, "attention_width": 5}, "heads even"),
        ({"mixer": ["gla"] * 3}, "3 entries for 2 layers"),
        ({"score_cap": 5, "backend": "fused"}, "no kernel"),
    ],
)
def test_what_a_mixer_cannot_honour_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        Stack(replace(SMALL, **settings))


def test_each_layer_has_its_own_window():
    stack = scrambled(Stack(replace(SMALL, layers=3, window=[2, None]), decoder=True))
    with capture_attention(stack) as captured:
        stack(torch.randn(1, 8, 16), CAUSAL)
    assert [int(weights[0, 0, -1].count_nonzero()) for (weights,) in captured.values()] == [3, 8, 3]


@pytest.mark.parametrize("causal", [False, True])
def test_the_short_convolution_and_squared_relu_follow_their_formulas(causal):
    core = replace(SMALL, layers=1, mixer="none", short_convolution=3, activation="relu_squared")
    stack, x = scrambled(Stack(core, decoder=causal)), torch.randn(7, 16)
    mixing, feeding = stack.blocks[0].self_attention, stack.blocks[0].feedforward
    y = x + none(mixing.sublayer, mixing.norm(x) + convolved(mixing.convolution, mixing.norm(x), causal), causal)
    y = y + feeding.sublayer.output(feeding.sublayer.input(feeding.norm(y)).clamp(min=0) ** 2)
    assert_close(stack(x[None], Visibility(causal=causal))[0], stack.norm(y), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MIXERS)
def test_with_every_head_off_a_mixer_gives_only_its_bias(name):
    stack = scrambled(Stack(replace(SMALL, mixer=name, layers=1), decoder=True))
    mixer = stack.blocks[0].self_attention.sublayer
    with triptych.intervene(stack, replace={"*.heads.0": 0, "*.heads.1": 0}):
        assert_close(mixer(torch.randn(1, 5, 16), CAUSAL), mixer.output.bias.expand(1, 5, 16))


def test_differential_attention_takes_an_odd_number_of_heads():
    check_attention("differential", core=CoreConfig(width=24, heads=3, positions="rotary"), length=12)


def test_several_convolutions_share_a_state():
    first, second = (ShortConvolution(4, 3, "decoder") for _ in range(2))
    x, state = torch.randn(1, 6, 4), State()
    steps = [second(first(token, CAUSAL, state), CAUSAL, state) for token in x.split(1, dim=1)]
    assert_close(torch.cat(steps, dim=1), second(first(x, CAUSAL), CAUSAL))


def test_a_step_that_is_called_with_keywords_can_be_watched():
    mixer, inputs = build_mixer(replace(SMALL, mixer="gla"), "decoder", 0), torch.randn(3, 1, 2, 5, 8)
    with capture_attention(mixer) as captured:
        output = mixer.step(*inputs, visibility=CAUSAL, beta=torch.rand(1, 2, 5, 1))
    assert_close(captured[""][0] @ inputs[2], output, atol=1e-4, rtol=1e-4)


def test_the_delta_rule_makes_no_tensor_on_another_device():
    devices = set()

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            devices.update([result.device.type] if isinstance(result, torch.Tensor) else [])
            return result

    x, gate, memory = (torch.empty(1, 2, *shape, device="meta") for shape in ((40, 4), (40, 1), (4, 4)))
    with Watching():
        chunked(x, x, x, gate, gate, memory)
    assert devices == {"meta"}
