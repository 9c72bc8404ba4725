import copy
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.kernels import assert_all_close, assert_matches_plain_form, in_fp64, is_compiled, results
from triptych.core import CoreConfig, KeyValueCache, Recurrence, ShortConvolution, Stack, Visibility, attend
from triptych.core.kernels.convolution import convolve
from triptych.core.kernels.fused import plain_forms
from triptych.core.kernels.linear import compiled_linear
from triptych.core.kernels.norm import Form, normalise
from triptych.core.kernels.pointwise import Pointwise
from triptych.core.kernels.rotation import rotate
from triptych.core.mixers import MIXERS
from triptych.core.mixers.recurrence import plain_scan, scan
from triptych.core.parts import Activation, drop

CAUSAL = Visibility(causal=True)
slow = partial(pytest.param, marks=pytest.mark.slow)


def heads(batch, count, tokens, width):
    return torch.randn(batch, tokens, count, width).transpose(1, 2)


def recurrence_inputs(tokens, keys, values, decay, has_beta):
    draw = partial(heads, 2, 3, tokens)
    log_decay = None if decay is None else -draw(keys if decay == "channel" else 1).abs()
    beta = 2 * draw(1).sigmoid() if has_beta else None
    return [draw(keys), F.normalize(draw(keys), dim=-1), draw(values), log_decay, beta, torch.randn(2, 3, keys, values)]


@pytest.mark.parametrize("has_beta", [False, True])
@pytest.mark.parametrize("decay", [None, "head", "channel"])
@pytest.mark.parametrize(("keys", "values"), [(6, 19), slow(1, 1), slow(32, 32), slow(48, 80), slow(128, 136)])
def test_the_recurrence_matches_the_token_loop(keys, values, decay, has_beta):
    for tokens, reverse in (1, False), (32, True), (75, False), (75, True):
        skip = None if has_beta else torch.randn(3)
        # A fifth of the decays are below the bound.
        inputs = [*recurrence_inputs(tokens, keys, values, decay, has_beta), skip, -1.3, reverse]
        assert_matches_plain_form(scan, inputs, 1e-5, partial(plain_scan, is_explicit=True))


def test_the_recurrence_keeps_its_precision_over_thousands_of_tokens():
    inputs = recurrence_inputs(3000, 6, 19, "head", True)
    inputs[3] *= torch.tensor([1e-4, 0.1, 30])[:, None, None]
    assert_matches_plain_form(scan, [*inputs, None, -30.0, False], 2e-5)


def test_a_recurrence_broadcasts_its_gates_and_ignores_those_of_padding():
    query, key, value, *_ = recurrence_inputs(40, 6, 19, None, False)
    step, log_decay = Recurrence(CoreConfig()), -torch.rand(1, 3, 1, 1)
    whole = log_decay.repeat(2, 1, 40, 1)
    whole[:, :, :5] = -torch.inf
    visibility = Visibility(key_mask=torch.arange(40).expand(2, -1) >= 5, causal=True)
    assert torch.equal(*(step(query, key, value, visibility, gate) for gate in (log_decay, whole)))


def test_a_recurrence_refuses_shapes_that_do_not_match_and_reads_past_none():
    query, key, value, *_ = recurrence_inputs(40, 6, 19, None, False)
    with pytest.raises(RuntimeError):
        Recurrence(CoreConfig())(query, key[:, :, :9], value, CAUSAL)


@pytest.mark.parametrize(
    ("form", "parts"),
    [
        (Form(1e-5, centred=True), "wb"),
        (Form(1e-6), "wg"),
        (Form(1e-5, gate="before"), "wg"),
        (Form(0.1, scale=0.3), ""),
    ],
)
@pytest.mark.parametrize("shape", [(3, 2, 50, 37), slow((2, 70, 5)), slow((1, 3, 768))])
def test_a_norm_matches_torchs(form, parts, shape):
    sizes = {"w": shape[-1:], "b": shape[-1:], "g": shape}
    others = [torch.randn(size) if name in parts else None for name, size in sizes.items()]
    x = (3 + torch.randn(*shape[:-1], 2 * shape[-1]))[..., : shape[-1]]
    assert_matches_plain_form(normalise, [x, *others, form])


@pytest.mark.parametrize(
    ("taps", "before", "after", "silu"), [(4, 3, 0, True), (7, 3, 3, False), (4, 0, 0, True), slow(1, 0, 0, False)]
)
def test_the_short_convolution_matches_torchs(taps, before, after, silu):
    for tokens in 2 + taps - before, 131, 260:
        inputs = [torch.randn(2, tokens, 37), torch.randn(37, taps), torch.randn(37), before, after, silu]
        assert_matches_plain_form(convolve, inputs)


@pytest.mark.parametrize(
    "name", ["relu", "gelu", "gelu_tanh", "silu", "relu_squared", "swiglu", "geglu", "geglu_exact"]
)
def test_an_activation_matches_torchs(name):
    x = 3 * torch.randn(2, 70, 38)
    x[0, 0, 0] = 0
    assert_matches_plain_form(Activation(name), [x])
    x[0, 0, 0], x[0, 1], x[0, 2] = torch.nan, 1e4, -1e4
    torch.testing.assert_close(Activation(name)(x), Activation(name)(x.double()).float(), equal_nan=True)


@pytest.mark.parametrize("function", [torch.exp, torch.log, torch.log1p, torch.tanh, torch.sigmoid, F.softplus])
def test_the_elementary_functions_are_within_a_few_roundings_over_their_whole_range(function):
    sizes = torch.logspace(-30, 1.9, 5000)
    x = torch.cat([sizes, -sizes, torch.tensor([0, 1, -1, 1e30, -1e30, torch.inf, -torch.inf, torch.nan])]).view(
        1, -1, 8
    )
    expected = function(x.double()).float()
    torch.testing.assert_close(Pointwise(function)(x), expected, rtol=6e-7, atol=0, equal_nan=True)


def test_a_rotation_matches_its_formula():
    angles = torch.randn(70, 10)
    cos, sin = torch.cat([angles.cos()] * 2, 1), torch.cat([-angles.sin(), angles.sin()], 1)
    assert_matches_plain_form(lambda x: rotate(x, cos, sin), [heads(2, 3, 70, 20)])


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(401, 70, 67), (4100, 5, 3), (25, 400, 200), slow(24, 128, 256)]
)
def test_a_linear_layer_matches_torchs(rows, inputs, outputs):
    arguments = [torch.randn(1, rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)]
    assert_matches_plain_form(compiled_linear, arguments)


@pytest.mark.parametrize(
    "layout", [lambda x: x.mT.contiguous().mT, lambda x: x[..., :1].expand_as(x), lambda x: x[:1, :, :1].expand_as(x)]
)
def test_inputs_and_gradients_may_lie_in_memory_in_any_way(layout):
    cos, sin = torch.randn(2, 20, 20)
    operations = [
        Activation("swiglu"),
        lambda x: normalise(x, cos[0].to(x.dtype), None, x, Form(1e-6)),
        lambda x: rotate(x, cos, sin),
        lambda x: convolve(x[0], cos[:, :4].to(x.dtype), None, 3, 0, True)[None],
        lambda x: scan(x, x, x, None, None, None, None, -1.0, False)[0],
        lambda x: attend(x / 3, x, x)[0],
    ]
    for operation in operations:
        x, found = torch.randn(2, 3, 20, 20), []
        for dtype in torch.float32, torch.float64:
            y = operation(leaf := layout(x.to(dtype)).requires_grad_())
            found.append([y, *torch.autograd.grad(y, leaf, layout(y.detach()))])
        assert_all_close(*found, 1e-4)


@pytest.mark.parametrize("width", [4, 40])
def test_bf16_is_rounded_as_torch_rounds_it(width):
    x = torch.randn(3, 300, 2 * width).bfloat16()
    x[0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    product = Pointwise(torch.mul, parts=2)
    torch.testing.assert_close(product(x), product.plain(x), rtol=0, atol=0, equal_nan=True)


def test_dropout_treats_units_independently():
    kept = (drop(torch.ones(2000, 256), 0.5) > 0).float()
    # Each correlation has a deviation of 1/√(its samples), and six of those bound 2 million pairs.
    for matrix in kept, kept.T:
        correlations = matrix.corrcoef().triu(1)
        assert correlations.abs().max() < 6 / matrix.shape[1] ** 0.5


def stack(mixer, decoder=True, **settings):
    core = CoreConfig(width=32, heads=2, layers=1, mixer=mixer, dropout=0.0, norm="rms", bias=False, **settings)
    return Stack(core, decoder=decoder)


@pytest.mark.parametrize(
    "mixer", ["gla", "mamba2", "gated_delta", *map(slow, sorted({*MIXERS} - {"gla", "mamba2", "gated_delta"}))]
)
@pytest.mark.parametrize("causal", [True, slow(False)])
def test_a_block_matches_its_plain_form_with_padding_in_fp32_and_bf16(mixer, causal):
    model, x = stack(mixer, causal), torch.randn(3, 70, 32)
    visibility = Visibility(key_mask=torch.arange(70) < torch.tensor([[70], [33], [1]]), causal=causal)
    exact = copy.deepcopy(model).double()
    expected = results(partial(exact, visibility=visibility), [x.double()], list(exact.parameters()))
    assert_all_close(results(partial(model, visibility=visibility), [x], list(model.parameters())), expected, 2e-4)

    def error_in_bf16():
        with torch.autocast("cpu"):
            found = results(partial(model, visibility=visibility), [x], list(model.parameters()))
        return sum((part - exact).square().sum() for part, exact in zip(found, expected, strict=True)).sqrt()

    with plain_forms():
        plain_error = error_in_bf16()
    assert error_in_bf16() < 1.5 * plain_error


@torch.no_grad()
def decoded(model, x, prompt=3):
    cache = KeyValueCache()
    return torch.cat(
        [model(part, CAUSAL, cache=cache) for part in x.split([prompt] + [1] * (x.shape[1] - prompt), 1)], 1
    )


@pytest.mark.parametrize(
    ("mixer", "settings"),
    [
        ("gla", {}),
        ("mamba2", {"mixer_args": {"state_size": 6, "expand": 3}}),
        ("gated_delta", {"mixer_args": {"max_beta": 2}}),
        slow("gated_delta", {"mixer_args": {"convolution": 0}}),
        slow("mamba2", {"mixer_args": {"convolution": 1}}),
        slow("gated_delta", {"positions": "rotary", "key_value_heads": 1}),
        slow("gla", {"qk_norm": True}),
    ],
)
def test_decoding_token_by_token_matches_a_whole_pass_in_fp64(mixer, settings):
    model, x = stack(mixer, **settings), torch.randn(3, 12, 32)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    assert_all_close([decoded(copy.deepcopy(model), x)], [model.double()(x.double(), CAUSAL)], 1e-5)


@pytest.mark.parametrize("change", ["hook", "replace", "settings", "subclass"])
def test_decoding_heeds_a_change_to_a_mixers_parts(change):
    class Doubled(MIXERS["gated_delta"]):
        def recall(self, *arguments):
            return 2 * super().recall(*arguments)

    model, x = stack("gated_delta"), torch.randn(3, 12, 32)
    branch = model.blocks[0].self_attention
    if change == "hook":
        branch.sublayer.step.register_forward_hook(lambda module, inputs, output: -output)
    elif change == "replace":
        branch.sublayer.convolution = ShortConvolution(96, 2, "decoder")
    elif change == "settings":
        branch.sublayer.max_beta, branch.sublayer.step.fastest_decay, branch.sublayer.norm.eps = 2.0, -0.01, 0.5
    else:
        branch.sublayer = Doubled(model.config, "decoder")
    assert_all_close([decoded(model, x)], [model(x, CAUSAL)], 1e-5)


@pytest.mark.parametrize("mixer", ["softmax", "gated_delta"])
def test_a_gradient_penalty_has_the_gradient_of_the_plain_form(mixer):
    def penalty(x):
        return torch.autograd.grad(model(x, CAUSAL).sin().sum(), x, create_graph=True)[0]

    model, x = stack(mixer), torch.randn(2, 20, 32)
    found = results(penalty, [x])
    with torch.autocast("cpu"):
        assert torch.cosine_similarity(results(penalty, [x])[1].flatten(), found[1].flatten(), dim=0) > 0.9
    model.double()
    assert_all_close(found, results(penalty, in_fp64([x])), 1e-4)


def test_transforms_of_torch_see_the_plain_forms():
    model, x = stack("gated_delta"), torch.randn(1, 9, 32)
    last = lambda x: model(x, CAUSAL)[0, -1, :3]  # noqa: E731
    by_kernels = torch.autograd.functional.jacobian(last, x)
    torch.testing.assert_close(torch.func.jacrev(last)(x), by_kernels)
    torch.testing.assert_close(torch.autograd.functional.jacobian(last, x, vectorize=True), by_kernels)
    with plain_forms():
        assert not is_compiled(last(x))


def test_a_changed_input_is_noticed_as_by_torchs_own_operators():
    x = torch.randn(2, 5, 8, requires_grad=True) * 1
    y = normalise(x, nn.Parameter(torch.ones(8)), None, None, Form(1e-6))
    x.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


TRAIN = """
import hashlib, sys, torch
from triptych.core import CoreConfig, Recurrence, Visibility, attend
from triptych.core.kernels.convolution import convolve
from triptych.core.kernels.linear import compiled_linear
from triptych.core.kernels.norm import Form, normalise
from triptych.core.parts import drop
torch.manual_seed(0)
x, taps, gain, weight = (torch.randn(*shape).requires_grad_() for shape in [(9, 500, 32), (32, 4), (32,), (32, 32)])
upstream, causal = torch.randn(9, 2, 500, 16), Visibility(causal=True)
torch.set_num_threads(int(sys.argv[1]))
y = drop(normalise(convolve(x, taps, None, 3, 0, True), gain, None, None, Form(1e-6)), 0.1)
y = compiled_linear(y, weight, None).unflatten(-1, (2, 16)).transpose(1, 2)
y = attend(y, y, Recurrence(CoreConfig())(y, y, y, causal), causal)[0]
found = y.detach(), torch.autograd.grad(y, x, upstream)[0]
print(hashlib.sha256(b"".join(part.contiguous().numpy().tobytes() for part in found)).hexdigest())
"""


def digest(cache, threads=1):
    command = [sys.executable, "-c", TRAIN, str(threads)]
    environment = os.environ | {"TRIPTYCH_CACHE": str(cache), "PYTHONPATH": os.pathsep.join(sys.path), "PATH": ""}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_kernels_need_no_compiler_are_compiled_once_and_give_the_same_bits_on_any_threads(tmp_path):
    expected = digest(tmp_path)
    files = {path: path.stat().st_mtime_ns for path in (tmp_path / "kernels").iterdir()}
    assert digest(tmp_path, threads=3) == expected
    assert files == {path: path.stat().st_mtime_ns for path in (tmp_path / "kernels").iterdir()}
    for path in files:
        path.write_bytes(path.read_bytes()[:200])
    assert digest(tmp_path) == expected
    assert digest(next(iter(files)) / "not a folder") == expected


ON_AN_OLDER_CPU = """
import sys, pytest
from triptych.core.kernels.compiler import machine
machine.processor = lambda: (sys.argv[1], sys.argv[2])
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", "tests/core/test_kernels.py", "tests/core/test_tiled.py"]))
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs an x86 CPU")
def test_the_kernels_are_right_with_narrower_vectors(request):
    command = [sys.executable, "-c", ON_AN_OLDER_CPU, "haswell", "+sse2,+avx2,+fma"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
