from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from triptych.core.kernels.fused import plain_forms
from triptych.nn.token_loss import loss_and_gradients, sequence_losses, summed_token_loss


@pytest.fixture(params=[nullcontext, plain_forms], ids=["kernel", "plain"])
def either_form(request):
    with request.param():
        yield


def example(ignored, spread=1.0):
    """More tokens than two chunks hold."""
    targets = torch.randint(1, 520, (9, 70)).masked_fill(torch.rand(9, 70) < 0.1, ignored)
    return (spread * torch.randn(9, 70, 8)).requires_grad_(), torch.randn(520, 8, requires_grad=True), targets


def reference(features, table, targets, ignored, smoothing):
    logits = F.linear(features.double(), table.double()).mT
    return F.cross_entropy(logits, targets, ignore_index=ignored, label_smoothing=smoothing, reduction="none").float()


@pytest.mark.parametrize(("ignored", "smoothing", "spread"), [(0, 0.1, 1), (-100, 0, 1), (0, 1, 1), (0, 0.1, 50)])
def test_the_chunked_loss_and_its_gradients_match_torch(either_form, ignored, smoothing, spread):
    features, table, targets = example(ignored, spread)
    found = summed_token_loss(features, table, targets=targets, ignored=ignored, smoothing=smoothing)
    expected = reference(features, table, targets, ignored, smoothing).sum()
    assert_close(found, expected)
    gradients = (torch.autograd.grad(loss / 7, (features, table)) for loss in (found, expected))
    assert_close(*gradients, atol=1e-5 * spread, rtol=1e-4)


def test_a_frozen_table_still_passes_the_gradient_on(either_form):
    features, table, targets = example(0)
    found = summed_token_loss(features, table.detach(), targets=targets, ignored=0, smoothing=0.1)
    expected = reference(features, table, targets, 0, 0.1).sum()
    assert_close(*(torch.autograd.grad(loss, features) for loss in (found, expected)))


@pytest.mark.parametrize(("vocabulary", "width", "counted"), [(2, 32, 1), (64, 33, 0.3), (7, 4, 0)])
def test_the_loss_takes_any_table_and_any_share_of_counted_tokens(vocabulary, width, counted):
    features, whole = torch.randn(3, 50, width, requires_grad=True), torch.randn(70, width, requires_grad=True)
    targets = torch.randint(vocabulary, (3, 50)).masked_fill(torch.rand(3, 50) >= counted, -100)
    found = summed_token_loss(features, whole[:vocabulary], targets=targets, ignored=-100, smoothing=0.1)
    expected = reference(features, whole[:vocabulary], targets, -100, 0.1).sum()
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(loss / 7, (features, whole)) for loss in (found, expected)))


def test_a_nan_reaches_the_loss_and_a_target_outside_the_vocabulary_is_refused(either_form):
    features, table, targets = (tensor.detach() for tensor in example(0))
    features[0, 0, 0], targets[0, 0] = torch.nan, 1
    assert summed_token_loss(features, table, targets=targets, ignored=0, smoothing=0).isnan()
    targets[3, 3] = len(table)
    with pytest.raises((IndexError, RuntimeError), match=r"outside the vocabulary|out of bounds"):
        summed_token_loss(features, table, targets=targets, ignored=0, smoothing=0)


def test_in_bf16_the_gradients_stay_near_those_of_fp32():
    features, table, targets = example(0)
    with torch.autocast("cpu", torch.bfloat16):
        found = summed_token_loss(features, table, targets=targets, ignored=0, smoothing=0.1)
    expected = reference(features, table, targets, 0, 0.1).sum()
    assert_close(found, expected, atol=0, rtol=1e-3)
    for ours, theirs in zip(*(torch.autograd.grad(loss, (features, table)) for loss in (found, expected)), strict=True):
        assert 0 < (ours - theirs).norm() < 0.02 * theirs.norm()


def test_a_gpus_path_which_keeps_the_padding_gives_the_same(monkeypatch):
    features, table, targets = (tensor.detach() for tensor in example(-100))
    arguments = features.flatten(0, 1), table, targets.flatten(), -100, 0.1, torch.float32, True
    expected = loss_and_gradients(*arguments)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert_close(loss_and_gradients(*arguments), expected, atol=1e-4, rtol=1e-4)
    # The meta device has no values, so anything that would wait for one raises.
    assert loss_and_gradients(*(x.to("meta") for x in arguments[:3]), *arguments[3:])[2].shape == table.shape


def test_each_sequences_loss_matches_torch():
    features, table, targets = example(0)
    expected = reference(features, table, targets, 0, 0).sum(1)
    assert_close(sequence_losses(features, table, targets=targets, ignored=0), expected)
