import copy
import sys
from dataclasses import replace
from functools import partial, reduce

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.kernels import assert_all_close, assert_matches_plain_form, is_compiled, results
from triptych.core import CoreConfig, FlexStep, Visibility, attend, plain_forms
from triptych.core.mixers import build_mixer
from triptych.core.steps import ExplicitAttention
from triptych.errors import InputError

CORE = CoreConfig(width=18, heads=3)
CAUSAL = Visibility(causal=True)
slow = partial(pytest.param, marks=pytest.mark.slow)


def inputs(queries=150, keys=150, widths=(6, 6, 19)):
    return [
        torch.randn(2, tokens, 3, width).transpose(1, 2)
        for tokens, width in zip((queries, keys, keys), widths, strict=True)
    ]


def padded(keys, *lengths):
    return torch.arange(keys) < torch.tensor(lengths)[:, None]


VISIBILITIES = {
    "causal": CAUSAL,
    "padded, with an empty row": Visibility(key_mask=padded(301, 77, 0)),
    "padded on the left": Visibility(key_mask=~padded(301, 0, 140), causal=True),
    "a window with global tokens": Visibility(window=5, global_tokens=2),
    "a window on a grid": Visibility(window=1, grid=(20, 15), global_tokens=1),
}


@pytest.mark.parametrize("name", VISIBILITIES)
@pytest.mark.parametrize("queries", [301, 41, slow(9), slow(80)])
def test_tiles_match_explicit_attention(name, queries):
    def attention(*x):
        return attend(*x, VISIBILITIES[name], backend="auto" if x[0].dtype == torch.float32 else "explicit")[0]

    assert_matches_plain_form(attention, inputs(queries, 301))


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 24, 64, 80, 128])
def test_tiles_match_at_any_width_and_in_bf16(width):
    attention = lambda *x: attend(*x, CAUSAL)[0]  # noqa: E731
    assert_matches_plain_form(attention, inputs(widths=[width] * 3), 1e-5)
    assert_matches_plain_form(attention, [x.bfloat16() for x in inputs(widths=[width] * 3)], 2e-2)


@pytest.mark.parametrize(
    ("settings", "visibility"),
    [
        ({"mixer": "forgetting"}, CAUSAL),
        ({"mixer": "forgetting", "positions": "alibi"}, Visibility(key_mask=padded(151, 151, 70), global_tokens=1)),
        ({"mixer": "sigmoid", "window": 70}, Visibility(key_mask=padded(151, 0, 90), causal=True)),
        ({"positions": "relative"}, CAUSAL),
        ({"positions": "relative"}, Visibility(grid=(10, 15), global_tokens=1)),
        ({"attention_sinks": True, "score_cap": 2.0}, Visibility(key_mask=padded(151, 0, 90))),
    ],
)
def test_a_layer_in_tiles_matches_its_explicit_form_with_every_weights_gradient(settings, visibility):
    core = CoreConfig(width=16, heads=2, bias=False, **settings)
    layer, exact = (build_mixer(replace(core, backend=name), "decoder", 0) for name in ("auto", "explicit"))
    for parameter in layer.parameters():
        parameter.data.normal_(std=0.3)
    exact.load_state_dict(layer.state_dict())
    x = torch.randn(2, 151, 16)
    found = results(partial(layer, visibility=visibility), [x], list(layer.parameters()))
    assert is_compiled(found[0])
    assert_all_close(
        found, results(partial(exact.double(), visibility=visibility), [x.double()], list(exact.parameters())), 3e-4
    )


class Learned(FlexStep):
    def __init__(self, core):
        super().__init__(core)
        shapes = {"slopes": (3,), "by_offset": (299, 3), "by_pair": (150, 150), "by_token": (2, 150), "gain": ()}
        self.tables = torch.nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})
        self.documents = torch.arange(150) // 40

    def score_mod(self, score, batch, head, query, key):
        tables = self.tables
        score = score * tables["gain"].sigmoid() - tables["slopes"][head].exp() * (1 + (query - key).abs()).log()
        # The indices fall along a tile, wrap from the end, stay the same and jump about.
        score = score + tables["by_offset"][key - query, head] + tables["by_offset"][(query - key).clamp(max=4) // 2, 0]
        return score + tables["by_pair"][query, key] * tables["by_token"][batch, (query * 7 + key) % 150].tanh()

    def mask_mod(self, batch, head, query, key):
        return (self.documents[query] == self.documents[key]) & ~((head == 1) & (query % 5 == 0))


def test_a_users_functions_and_the_tensors_that_they_learn_match_the_plain_form():
    step, x = Learned(CORE), inputs()
    found = results(partial(step, visibility=Visibility()), x, list(step.parameters()))
    exact = copy.deepcopy(step).double()
    assert is_compiled(found[0])
    expected = results(partial(exact, visibility=Visibility()), [part.double() for part in x], list(exact.parameters()))
    assert_all_close(found, expected, 1e-5)


def with_score_mod(function):
    step = FlexStep(CORE)
    step.score_mod = function
    return partial(step, visibility=CAUSAL)


@pytest.mark.parametrize(
    "function",
    [
        lambda s, b, h, q, k: s - torch.exp2(-(h + 1) * 8.0 / 3) * (q - k),
        lambda s, b, h, q, k: torch.where((q - k) % 3 == 1, -float("inf"), 2 / (2 + s**2)),
        slow(lambda s, b, h, q, k: s.relu().square() + (k - q) // 4 / 9 + torch.sign(k - 7) * 0.5 ** h.float()),
        slow(lambda s, b, h, q, k: s + ((q * 2_000_003 * k) % 11).to(s.dtype) - (k > 3) * torch.tensor(0.7)),
        slow(lambda s, b, h, q, k: s.clamp(-1, 1).masked_fill(q == k + 1, -3) / (q + 1).sqrt()),
        slow(lambda s, b, h, q, k: (q - k) * 0.01),
    ],
)
def test_a_score_mod_means_what_it_means_in_torch(function):
    assert_matches_plain_form(with_score_mod(function), inputs())


def test_a_number_that_a_score_mod_refers_to_may_change_between_calls():
    temperature = [1.0]
    step = with_score_mod(lambda s, b, h, q, k: s / temperature[0])
    for temperature[0] in 1.0, 3.0:
        assert_matches_plain_form(step, inputs())


def test_a_score_mod_that_indexes_past_its_tensor_is_refused():
    table = torch.zeros(100)
    with pytest.raises(InputError, match="beyond its end"):
        with_score_mod(lambda s, b, h, q, k: s + table[q - k])(*inputs())


class Squared(ExplicitAttention):
    def weigh(self, scores, mask):
        return scores.square() * mask


@pytest.mark.parametrize(
    "step", [with_score_mod(lambda s, b, h, q, k: s + torch.cos(q - k)), partial(Squared(CORE), visibility=CAUSAL)]
)
def test_what_no_kernel_computes_runs_in_plain_tiles_that_keep_no_scores(step):
    kept, x = [], inputs(1100, 1100)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: (kept.append(saved.numel()), saved)[1], lambda saved: saved
    ):
        found = results(step, x)
    assert not is_compiled(found[0])
    assert sum(kept) < 1100**2
    query, key, value = (part.double() for part in x)
    offsets = torch.arange(1100)[:, None] - torch.arange(1100)

    def closed_form(query, key, value):
        scores = query @ key.mT / 6**0.5
        if isinstance(step.func, Squared):
            return scores.square().tril() @ value
        return (scores + offsets.cos()).masked_fill(offsets < 0, -torch.inf).softmax(-1) @ value

    assert_all_close(found, results(closed_form, [query, key, value]), 1e-5)


def test_dropout_in_tiles_drops_weights_at_its_rate_and_the_same_ones_in_both_passes():
    def dropped(*x):
        torch.manual_seed(3)
        return attend(*x, dropout=0.25)[0]

    x = inputs(70, 19)
    factors = (dropped(*x[:2], torch.eye(19).expand(2, 3, -1, -1)) > 0) / 0.75
    assert (factors == 0).float().mean() == pytest.approx(0.25, abs=0.015)
    assert_matches_plain_form(dropped, x, oracle=lambda q, k, v: ((q @ k.mT / 6**0.5).softmax(-1) * factors) @ v)


def test_a_nan_reaches_the_queries_that_see_it():
    query, key, value = inputs()
    key[0, 0, 100, 0] = torch.nan
    is_nan = attend(query, key, value, CAUSAL)[0][0, 0].isnan().all(-1)
    assert torch.equal(is_nan, torch.arange(150) >= 100)


@pytest.mark.parametrize(
    "settings",
    [{"mixer": "forgetting", "attention_sinks": True}, {"mixer": "sigmoid", "positions": "relative", "score_cap": 2.0}],
)
def test_a_gradient_penalty_reaches_learned_biases_and_sinks(settings):
    layer = build_mixer(CoreConfig(width=16, heads=2, bias=False, **settings), "decoder", 0)
    visibility, x = Visibility(key_mask=padded(20, 0, 15), causal=True), torch.randn(2, 20, 16)

    def penalty(x):
        return torch.autograd.grad(layer(x, visibility).sin().sum(), [x, *layer.parameters()], create_graph=True)

    found = results(penalty, [x], list(layer.parameters()))
    layer.double()
    with sdpa_kernel(SDPBackend.MATH):
        assert_all_close(found, results(penalty, [x.double()], list(layer.parameters())), 1e-4)


def test_a_gradient_that_keeps_its_graph_drops_the_same_weights():
    x = [part.requires_grad_() for part in inputs(70, 19)]
    loss = attend(*x, dropout=0.25)[0].sin().sum()
    assert_all_close(
        *(torch.autograd.grad(loss, x, retain_graph=True, create_graph=keeps) for keeps in (True, False)), 1e-5
    )


def test_a_learned_scale_gets_its_gradient():
    def attention(query, key, value, scale):
        return attend(query, key, value, CAUSAL, scale=scale)[0]

    def closed_form(query, key, value, scale):
        return (scale * query @ key.mT + CAUSAL.as_scores(query, key)).softmax(-1) @ value

    assert_matches_plain_form(attention, [*inputs(), torch.rand(3, 1, 1)], 1e-5, closed_form)


def aliased(batch, head, query, key):
    local = causal = query >= key
    local &= query - key < 3
    return torch.where(head == 0, local, causal)


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, q, k: q - k < 3.0 ** (h + 1),
        lambda b, h, q, k: q * 0.1 - k == 0,
        lambda b, h, q, k: reduce(torch.logical_or, [k == 2 * n for n in range(400)]),
        aliased,
    ],
)
def test_a_masks_edge_lies_exactly_where_torch_puts_it(mask_mod):
    step, x = FlexStep(CORE), inputs()
    step.mask_mod = mask_mod
    with plain_forms():
        expected = step(*x, CAUSAL)
    torch.testing.assert_close(step(*x, CAUSAL), expected)


def test_extreme_windows_sinks_and_ties_give_the_plain_forms_results():
    def attention(query, key, value, sinks, weight):
        step = FlexStep(CORE)
        step.sinks = sinks
        step.score_mod = lambda s, b, h, q, k: torch.maximum(weight[h], weight[2]) * (1e-3 * s.abs()).sqrt()
        return step(query, key, value, Visibility(window=sys.maxsize))

    tables = torch.tensor([-torch.inf, 0, 1]), torch.tensor([1.0, 2, 1])
    assert_matches_plain_form(attention, [*inputs(17, 17), *tables], 1e-4)
