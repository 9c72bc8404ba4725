"""The recurrence behind linear attention, GLA, Mamba-2 and the delta rule. Its memory S is one matrix for each head:

    S ← decay · S                  forget
    v ← β (v - kᵀS)                with the delta rule, write only what S gets wrong
    S ← S + k vᵀ                   write
    output = qᵀS                   read

`stepwise` is these four lines. `chunked` gives the same through matrix products (Yang et al., 2024). On a CPU,
the kernel in `kernels/recurrence.py` runs in their place.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from triptych.core.cache import State
from triptych.core.config import CoreConfig
from triptych.core.kernels import recurrence as kernel
from triptych.core.kernels.cuda import recurrence as cuda
from triptych.core.kernels.fused import Fused, suits_kernel
from triptych.core.parts import at_least_fp32
from triptych.core.visibility import Visibility
from triptych.errors import InputError, require

_CHUNK = 32
_LARGEST_EXPONENT = 64
"""With a decay in each channel, `chunked` divides by the decay over half a chunk. This bound keeps that within fp32."""
_LOWEST_LOG_DECAY = -30.0
"""Lower log decays are clamped to this, since they lead to denormal numbers, on which a CPU is many times slower."""


def stepwise(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor | None, beta: Tensor | None, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """Runs the recurrence token by token on (batch, heads, tokens, width) tensors. Returns the outputs and the last S.

    The width of `beta` is 1. That of `log_decay` is 1, or the keys' for a decay in each channel.
    """
    outputs = []
    for t in range(query.shape[2]):
        q, k, v = query[:, :, t, None], key[:, :, t, None], value[:, :, t, None]
        if log_decay is not None:
            memory = log_decay[:, :, t, :, None].exp() * memory
        if beta is not None:
            v = beta[:, :, t, None] * (v - k @ memory)
        memory = torch.addcmul(memory, k.mT, v)
        outputs.append(q @ memory)
    return torch.cat(outputs, dim=2), memory


def chunked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | None,
    memory: Tensor,
    fastest: float = _LOWEST_LOG_DECAY,
) -> tuple[Tensor, Tensor]:
    """Computes what `stepwise` does, by attention within each chunk. Only S passes from one chunk to the next."""
    batch, heads, length, width = query.shape
    is_by_channel = log_decay is not None and log_decay.shape[-1] > 1
    count = math.ceil(length / (min(_CHUNK, 2 * int(_LARGEST_EXPONENT / -fastest)) if is_by_channel else _CHUNK))
    size = math.ceil(length / count)

    def cut(x: Tensor) -> Tensor:
        """Reshapes to (chunks, batch · heads, tokens, width). The zeros that pad the end neither write nor forget."""
        x = F.pad(x, (0, 0, 0, count * size - length)) if count * size > length else x
        return x.unflatten(2, (count, size)).permute(2, 0, 1, 3, 4).contiguous().flatten(1, 2)

    query, key, value = cut(query), cut(key), cut(value)
    decay = _Decay(key, None if log_decay is None else cut(log_decay))
    writers = decay.to_end(key).mT
    if beta is not None:
        # Each token's correction depends on those before it, which is a triangular system.
        beta, identity = cut(beta), torch.eye(size, dtype=key.dtype, device=key.device)
        inverse = torch.linalg.solve_triangular(decay.scores(key) * beta, identity, upper=False, unitriangular=True)
        inverse = inverse * beta.mT
        value, readers = inverse @ value, inverse @ decay.from_start(key)
        transitions = decay.whole * torch.eye(width, dtype=key.dtype, device=key.device) - writers @ readers
    starts, memory = [], memory.flatten(0, 1)
    for written, carried in zip(writers @ value, decay.whole if beta is None else transitions, strict=True):
        starts.append(memory)
        memory = (torch.addcmul if beta is None else torch.baddbmm)(written, carried, memory)
    start = torch.stack(starts)
    if beta is not None:
        value = value - readers @ start
    output = decay.scores(query) @ value + decay.from_start(query) @ start
    output = output.unflatten(1, (batch, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2).transpose(1, 2)
    return output[:, :, :length], memory.unflatten(0, (batch, heads))


class _Decay:
    """Computes how much memory survives between two positions in a chunk, from differences of log decays."""

    def __init__(self, key: Tensor, log_decay: Tensor | None) -> None:
        self.key, self.between = key, None
        self.total = total = None if log_decay is None else log_decay.clamp(min=_LOWEST_LOG_DECAY).cumsum(-2)
        self.whole = key.new_ones(len(key), 1, 1, 1) if total is None else _surviving_share(total[..., -1:, :]).mT
        if total is not None and total.shape[-1] == 1:
            self.between = _surviving_share((total - total.mT).tril()).tril()

    def from_start(self, x: Tensor) -> Tensor:
        return x if self.total is None else x * _surviving_share(self.total)

    def to_end(self, x: Tensor) -> Tensor:
        return x if self.total is None else x * _surviving_share(self.total[..., -1:, :] - self.total)

    def scores(self, x: Tensor) -> Tensor:
        """Returns the dot product of each row of `x` with each key up to its own position, decayed over the gap."""
        if self.between is not None:
            return x @ self.key.mT * self.between
        if self.total is None:
            return (x @ self.key.mT).tril()
        centred = self.total - self.total[..., self.total.shape[-2] // 2, None, :].detach()
        return ((x * centred.exp()) @ (self.key * (-centred).exp()).mT).tril()


def _surviving_share(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=_LOWEST_LOG_DECAY).exp()


def plain_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | None,
    memory: Tensor | None,
    skip: Tensor | None = None,
    fastest: float = _LOWEST_LOG_DECAY,
    reverse: bool = False,
    is_explicit: bool = False,
) -> tuple[Tensor, Tensor]:
    """Runs `stepwise` if it is asked to be explicit, and otherwise `chunked` or a GPU's kernel.

    With `reverse` it starts at the last token. Each head adds `skip` times a token's value to its output.
    """
    log_decay = None if log_decay is None else log_decay.clamp(min=fastest)
    inputs: list[Any] = [x.flip(2) if reverse and x is not None else x for x in (query, key, value, log_decay, beta)]
    form = partial(_in_fp32, stepwise if is_explicit or query.shape[2] == 1 else partial(chunked, fastest=fastest))
    output, memory = (None if is_explicit else cuda.scan(*inputs, memory, form)) or form(*inputs, memory)  # type: ignore[call-arg]
    output = output.flip(2) if reverse else output
    return (output if skip is None else torch.addcmul(output, value, skip[:, None, None])).to(value.dtype), memory


def _in_fp32(form: Callable[..., tuple[Tensor, Tensor]], *inputs: Any) -> tuple[Tensor, Tensor]:
    """Runs a form of the recurrence at full precision, and from an empty memory if none is given."""
    dtype = torch.promote_types(inputs[2].dtype, torch.float32)
    query, key, value = (x.to(dtype) for x in inputs[:3])
    log_decay, beta, memory = (x if x is None else x.to(dtype) for x in inputs[3:])
    if memory is None:
        memory = value.new_zeros(*key.shape[:2], key.shape[-1], value.shape[-1])
    with torch.autocast(query.device.type, enabled=False):
        return form(query, key, value, log_decay, beta, memory)


class _Scan(Fused):
    plain = staticmethod(plain_scan)
    forward, backward = staticmethod(kernel.forward), staticmethod(kernel.backward)

    def __call__(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        """Takes the arguments of `plain_scan`, up to `reverse`."""
        if suits_kernel(*arguments) and kernel.fits(*arguments[:7]):
            return self.run(*arguments)
        return self.plain(*arguments)


scan = _Scan()


class Recurrence(nn.Module):
    """Runs the recurrence as an attention step, in fp32. If it is not causal, it runs both ways and adds the two.

    Without gates it then sums over all keys, and so counts a token's own key once.
    """

    checks_decay = False
    """The checker sets this to refuse a positive log decay. Training does not, since reading a value stalls a GPU."""

    def __init__(self, core: CoreConfig, fastest_decay: float = _LOWEST_LOG_DECAY) -> None:
        """Log decays are clamped to `fastest_decay`. With a decay in each channel, -4 allows chunks 8 times as long."""
        super().__init__()
        require(_LOWEST_LOG_DECAY <= fastest_decay < 0, f"fastest_decay must be from {_LOWEST_LOG_DECAY} to below 0.")
        self.is_explicit, self.fastest_decay = core.backend == "explicit", float(fastest_decay)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        visibility: Visibility,
        log_decay: Tensor | None = None,
        beta: Tensor | None = None,
        state: State | None = None,
    ) -> Tensor:
        require(visibility.window is None and visibility.position_bias is None, "A recurrence has no window or bias.")
        require(value.shape[2] > 0, "A recurrence needs at least one token.")
        log_decay, beta = (None if gate is None else gate.expand(*value.shape[:3], -1) for gate in (log_decay, beta))
        key = visibility.without_padding(key)
        log_decay = None if log_decay is None else visibility.without_padding(log_decay)
        if self.checks_decay and log_decay is not None:
            _require_logarithm(log_decay)
        skip = self.skip_weights()
        if not visibility.causal and log_decay is None and beta is None and skip is None:
            # Order does not matter, so one S serves every token.
            with torch.autocast(query.device.type, enabled=False):
                return (at_least_fp32(query) @ (at_least_fp32(key).mT @ at_least_fp32(value))).to(value.dtype)
        run = partial(plain_scan, is_explicit=True) if self.is_explicit else scan
        inputs = query, key, value, log_decay, beta
        output, memory = run(*inputs, None if state is None else state.get(self), skip, self.fastest_decay, False)
        if state is not None:
            state[self] = memory
        return output if visibility.causal else output + run(*inputs, None, None, self.fastest_decay, True)[0]

    def skip_weights(self) -> Tensor | None:
        """Gives the share of a token's own value that each head adds to its output, as Mamba-2's D does."""
        return None


def _require_logarithm(log_decay: Tensor) -> None:
    highest = float(log_decay.detach().max())
    if highest > 1e-4:  # This leaves room for the epsilon in log(a + epsilon).
        raise InputError(
            f"A log_decay reaches {highest:.2g}, and above 0 the memory grows without bound. Give Recurrence the "
            "logarithm of the decay, as logsigmoid(x) in place of sigmoid(x)."
        )
