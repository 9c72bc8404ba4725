"""Records attention through hooks. The model runs unchanged, and the weights are computed separately."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from triptych.core.attention import attend
from triptych.core.cache import State
from triptych.core.mixer import Mixer
from triptych.core.steps import SoftmaxAttention, step_output
from triptych.core.visibility import Visibility
from triptych.errors import require


@dataclass(frozen=True, eq=False)
class AttentionCall:
    """Records one call of an attention step. It holds no matrix of scores, so it stays small for a long input."""

    name: str
    kind: str
    layer: int
    step: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    visibility: Visibility
    output: Tensor
    gates: tuple[Any, ...] = ()
    """Holds the step's further arguments, such as a recurrence's decays."""

    @property
    def size(self) -> int:
        return self.query.shape[:-1].numel() * self.key.shape[-2]

    @property
    def values(self) -> Tensor:
        """Gives each value a row. Values n times as wide as the output are n for each token, as in DeltaProduct."""
        return self.value.unflatten(-1, (-1, self.output.shape[-1])).flatten(-3, -2)

    def by_token(self, x: Tensor) -> Tensor:
        """Sums the last axis, which has an entry for each of `values`, over each token's."""
        tokens = self.value.shape[-2]
        return x if x.shape[-1] == tokens else x.unflatten(-1, (tokens, -1)).sum(-1)

    def weights(self) -> Tensor:
        """Computes the (batch, heads, queries, keys) attention weights."""
        return self.by_token(self.weights_of_values())

    @torch.no_grad()
    def weights_of_values(self) -> Tensor:
        is_decoding = any(isinstance(gate, State) for gate in self.gates)
        require(not is_decoding, "A recurrent mixer keeps no keys while it decodes: watch a whole pass instead.")
        inputs: tuple[Any, ...] = self.query, self.key, self.value, self.visibility, *self.gates
        # Calling `forward` directly skips the hook, which would record this call too.
        step = partial(attend, backend="explicit") if type(self.step) is SoftmaxAttention else self.step.forward
        result = step(*inputs)
        return (
            result[1]
            if isinstance(result, tuple) and result[1:] and result[1] is not None
            else self._recovered_weights()
        )

    def _recovered_weights(self) -> Tensor:
        """Recovers the weights of a step that returns none: with one-hot values, its output is its weights."""
        name = type(self.step).__name__
        refusal = f"{name}'s output is no weighted sum of its values: have it return its weights too."
        require(self.value.shape[-1] % self.output.shape[-1] == 0, refusal)
        values, parts = self.values, []
        count, width = values.shape[-2:]
        identity = torch.eye(count, count + -count % width, dtype=values.dtype, device=values.device)
        for units in identity.split(width, dim=1):
            one_hot = units.reshape(self.value.shape[-2:]).expand_as(self.value)
            parts.append(step_output(self.step.forward(self.query, self.key, one_hot, self.visibility, *self.gates)))
        weights, tolerance = torch.cat(parts, dim=-1)[..., :count], 1e-2 * float(self.output.abs().max())
        require(torch.allclose(weights @ values, self.output, rtol=1e-2, atol=tolerance), refusal)
        return weights


@contextmanager
def record_attention(model: nn.Module) -> Iterator[list[AttentionCall]]:
    """Collects every attention call in order. With gradients on, one can differentiate with respect to its output."""
    calls: list[AttentionCall] = []

    def keep(call: AttentionCall) -> None:
        if torch.is_grad_enabled() and not call.output.requires_grad:  # The layers so far are frozen.
            call.output.requires_grad_()
        calls.append(call)

    with _watching(model, keep):
        yield calls


@contextmanager
def capture_attention(model: nn.Module, layers: Collection[int] | None = None) -> Iterator[dict[str, list[Tensor]]]:
    """Collects (batch, heads, queries, keys) weights by module name, one tensor a call, of `layers` or of all."""
    captured: dict[str, list[Tensor]] = {}

    def keep(call: AttentionCall) -> None:
        if layers is None or call.layer in layers:
            captured.setdefault(call.name, []).append(call.weights())

    with _watching(model, keep):
        yield captured


@contextmanager
def _watching(model: nn.Module, watcher: Callable[[AttentionCall], None]) -> Iterator[None]:
    def hook(name: str, module: Mixer, step: nn.Module, inputs: Any, named: Any, result: Any) -> None:
        if named:
            (call := inspect.signature(step.forward).bind(*inputs, **named)).apply_defaults()
            inputs = () if call.kwargs else call.args
        require(
            len(inputs) >= 4 and isinstance(inputs[3], Visibility),
            f"{type(module).__name__}'s `step` takes no queries, keys, values and visibility, so it has no weights to "
            "look at.",
        )
        query, key, value, visibility, *gates = inputs
        given = query, key, value.detach(), visibility, step_output(result), tuple(gates)
        watcher(AttentionCall(name, module.kind, module.layer, step, *given))

    with ExitStack() as hooks:
        for name, mixer, step in attention_steps(model):
            # This hook runs first, so that it sees the step's output before an intervention replaces it.
            hooks.enter_context(step.register_forward_hook(partial(hook, name, mixer), prepend=True, with_kwargs=True))
        yield


def attention_steps(model: nn.Module) -> Iterator[tuple[str, Mixer, nn.Module]]:
    """Yields each mixer's name, the mixer and its attention step."""
    for name, module in model.named_modules():
        if not isinstance(module, Mixer):
            continue
        if isinstance(step := getattr(module, "step", None), nn.Module):
            yield name, module, step
        else:
            is_wrapper = any(isinstance(part, Mixer) for child in module.children() for part in child.modules())
            require(is_wrapper, f"{type(module).__name__} has no module `step`, so it has no weights to look at.")
