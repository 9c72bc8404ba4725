"""Puts a step and a mixer behind one interface, so that the same checks serve both."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from triptych.core import CoreConfig, KeyValueCache, Recurrence, State, Visibility
from triptych.core.mixer import checked_mixer_output
from triptych.core.steps import run_step, step_output
from triptych.errors import InputError, require
from triptych.testing.leaks import CAUSAL, SHORT, Subject, own_randomness

_GPU_ROUNDING = 2e-2
"""A GPU kernel may round to bf16 inside, and differently for each shape. A leak is sought within one shape."""


class Layer(Subject):
    """Wraps the step or mixer under test. Its inputs are (batch, heads, tokens, width) tensors."""

    input_names: ClassVar[Sequence[str]]

    def __init__(
        self, module: nn.Module, core: CoreConfig, kinds: Collection[str], tolerance: float, device: torch.device
    ) -> None:
        super().__init__(module)
        self.core, self.kinds, self.tolerance, self.device = core, kinds, tolerance, device
        module.to(device)
        # This comes before the noise, which could push a sound weight that is itself a log decay above 0.
        self._refuse_positive_log_decays()
        with torch.no_grad():
            for parameter in filter(lambda parameter: parameter.requires_grad, module.parameters()):
                # A part that starts at zero would hide its faults.
                parameter.add_(self.noise(parameter) * torch.randn_like(parameter, device="cpu").to(device))

    @property
    def allowed_gap(self) -> float:
        return self.tolerance if self.device.type == "cpu" else max(self.tolerance, _GPU_ROUNDING)

    def _refuse_positive_log_decays(self) -> None:
        recurrences = [part for part in self.module.modules() if isinstance(part, Recurrence)]
        if not recurrences:
            return
        for part in recurrences:
            part.checks_decay = True
        try:
            with own_randomness(self.device):
                self(*self.inputs(3, SHORT), Visibility(causal="decoder" in self.kinds))
        except InputError as error:
            raise InputError(f"{type(self.module).__name__}: {error}") from error
        except Exception:  # The checks meet this crash again, and report it.
            return
        finally:
            for part in recurrences:
                part.checks_decay = False

    def draw(self, *shape: int) -> Tensor:
        return super().draw(*shape).to(self.device)

    def noise(self, parameter: Tensor) -> float:
        return 0.3

    def inputs(self, batch: int, tokens: int) -> Sequence[Tensor]:
        raise NotImplementedError

    def forward(self, *inputs: Tensor, visibility: Visibility) -> Tensor:
        raise NotImplementedError

    def slowly(self, reference: Callable[..., Any], *inputs: Tensor, visibility: Visibility) -> Tensor:
        """Gives what `forward` should, by a user's function of the module and of the module's own arguments."""
        try:
            inspect.signature(reference).bind(self.module, *inputs, visibility)
        except TypeError as error:
            raise InputError(f"reference must take the module, its inputs and the visibility: {error}.") from error
        output = step_output(reference(self.module, *inputs, visibility))
        require(isinstance(output, Tensor), f"reference must return a tensor, not {type(output).__name__}.")
        return output

    def in_pieces(self, *inputs: Tensor, ends: Sequence[int]) -> Tensor:
        """Decodes the tokens up to each of `ends` in turn."""
        raise NotImplementedError

    def __call__(self, *inputs: Any, seed: int = 0) -> Tensor:
        """Takes the inputs, and then the visibility."""
        return self.run(partial(self.forward, visibility=inputs[-1]), *inputs[:-1], seed=seed)

    def rounded(self, inputs: Sequence[Tensor], *, mixed: bool) -> list[Tensor]:
        """Returns the inputs in the dtype that the layer gets them in during bf16 training."""
        return [x.bfloat16() for x in inputs]

    def randomness(self, *inputs: Any) -> tuple[bool, bool]:
        """Tells whether the layer is random on these inputs, and whether it is so even with a fixed seed."""
        first, state = self(*inputs), torch.get_rng_state()
        has_drawn = not torch.equal(state, torch.Generator().manual_seed(0).get_state())
        same, other = (first.allclose(self(*inputs, seed=seed), 0, self.tolerance / 10, True) for seed in (0, 1))
        return has_drawn or not (same and other), not same

    @contextmanager
    def in_bf16(self, *, mixed: bool) -> Iterator[None]:
        """Runs the module as bf16-mixed or bf16-true would, and restores its weights afterwards."""
        saved = [(x, x.data) for x in (*self.module.parameters(), *self.module.buffers()) if x.is_floating_point()]
        default = torch.get_default_dtype()
        try:
            if not mixed:
                torch.set_default_dtype(torch.bfloat16)
                for tensor, data in saved:
                    tensor.data = data.bfloat16()
            with torch.autocast(self.device.type, torch.bfloat16, enabled=mixed):
                yield
        finally:
            torch.set_default_dtype(default)
            for tensor, data in saved:
                tensor.data = data


class StepLayer(Layer):
    input_names = ("query", "key", "value")

    def inputs(self, batch: int, tokens: int) -> Sequence[Tensor]:
        return self.draw(3, batch, self.core.heads, tokens, self.core.head_width).unbind()

    def forward(self, *inputs: Tensor, visibility: Visibility) -> Tensor:
        query, key, value = inputs
        return run_step(self.module, query, key, value, visibility)

    def in_pieces(self, *inputs: Tensor, ends: Sequence[int]) -> Tensor:
        query, key, value = inputs
        parts = [(query[:, :, start:end], key[:, :, :end], value[:, :, :end]) for start, end in pairwise([0, *ends])]
        return torch.cat([self.forward(*part, visibility=CAUSAL) for part in parts], dim=2)


class MixerLayer(Layer):
    """Wraps a mixer, and treats its input as a single head."""

    input_names = ("x",)

    def noise(self, parameter: Tensor) -> float:
        return 0.3 if parameter.ndim < 2 else parameter.shape[-1] ** -0.5

    def inputs(self, batch: int, tokens: int) -> Sequence[Tensor]:
        return [self.draw(batch, 1, tokens, self.core.width)]

    def forward(self, *inputs: Tensor, visibility: Visibility) -> Tensor:
        return self._mix(inputs[0][:, 0], visibility, None)[:, None]

    def slowly(self, reference: Callable[..., Any], *inputs: Tensor, visibility: Visibility) -> Tensor:
        return super().slowly(reference, inputs[0][:, 0], visibility=visibility)[:, None]

    def in_pieces(self, *inputs: Tensor, ends: Sequence[int], cache: KeyValueCache | None = None) -> Tensor:
        cache, outputs = cache or KeyValueCache(), []
        for end in ends:
            outputs.append(self._mix(inputs[0][:, 0, cache.length : end], CAUSAL, cache.state(self.module)))
            cache.length = end
        return torch.cat(outputs, dim=1)[:, None]

    def rounded(self, inputs: Sequence[Tensor], *, mixed: bool) -> list[Tensor]:
        return list(inputs) if mixed else super().rounded(inputs, mixed=mixed)

    def _mix(self, x: Tensor, visibility: Visibility, state: State | None) -> Tensor:
        return checked_mixer_output(self.module, self.module(x, visibility, state=state), x)
