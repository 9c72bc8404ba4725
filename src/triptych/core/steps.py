"""An attention step maps queries, keys and values to outputs. It is softmax, a variant of it, or a user's class."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from triptych._support.plugins import instantiate
from triptych.core.attention import Places, attend, explicit_in_tiles, masked_softmax
from triptych.core.config import CoreConfig
from triptych.core.tiled import Weighting, tiled_attention
from triptych.core.visibility import Visibility
from triptych.errors import InputError, require


class SoftmaxAttention(nn.Module):
    """This is the built-in attention step. A user's class with the same two signatures can take its place."""

    def __init__(self, core: CoreConfig) -> None:
        super().__init__()
        self.dropout, self.backend = core.attention_dropout, core.backend

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility
    ) -> tuple[Tensor, Tensor | None]:
        return attend(query, key, value, visibility, dropout=self.dropout * self.training, backend=self.backend)


class ExplicitAttention(nn.Module):
    """Computes softmax with what torch's kernel lacks: a soft cap (Gemma Team, 2024) and sinks (OpenAI, 2025).

    `modify` and `weigh` define it on a tile of scores, and `weighting` says the same to the kernels.
    """

    has_kernel: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        if vars(cls).keys() & {"modify", "weigh"} and "weighting" not in vars(cls):
            cls.has_kernel = False

    def __init__(self, core: CoreConfig) -> None:
        super().__init__()
        require(core.backend != "fused", "model.core.backend fused has no kernel for this attention: use auto.")
        self.dropout, self.cap, self.backend = core.attention_dropout, core.score_cap, core.backend
        self.sinks = nn.Parameter(torch.zeros(core.heads)) if core.attention_sinks else None

    def forward(self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility) -> Tensor:
        scale, dropout = query.shape[-1] ** -0.5, self.dropout * self.training

        plain = partial(explicit_in_tiles, scale=scale, dropout=dropout, modify=self.modify, weigh=self.weigh)
        if self.has_kernel and self.backend == "auto":
            output = tiled_attention(query, key, value, visibility, self.weighting(scale, dropout), plain)
            if output is not None:
                return output
        return plain(query, key, value, visibility)

    def weighting(self, scale: float, dropout: float) -> Weighting:
        score_mod = None if self.cap is None else lambda score, *place: self.capped(score)
        return Weighting(scale, dropout, score_mod, sinks=self.sinks)

    def capped(self, scores: Tensor) -> Tensor:
        return scores if self.cap is None else self.cap * (scores / self.cap).tanh()

    def modify(self, scores: Tensor, where: Places) -> Tensor:
        return self.capped(scores)

    def weigh(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        """Turns scores into weights. `mask` is True for a visible key, and None if every key is visible."""
        if self.sinks is None:
            return masked_softmax(scores, mask)
        sinks = self.sinks[:, None, None].to(scores.dtype).expand(*scores.shape[:-1], 1)
        return torch.cat([hide(scores, mask), sinks], dim=-1).softmax(-1)[..., :-1]


def hide(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Sets the scores of hidden keys to -inf."""
    return scores if mask is None else scores.masked_fill(~mask, -torch.inf)


class FlexStep(ExplicitAttention):
    """Trains the functions that `flex_attention` takes, on any device. A subclass may define them as methods."""

    score_mod: Callable[..., Tensor] | None = None
    """Maps the scalars (score, batch, head, query, key) to the new score."""
    mask_mod: Callable[..., Tensor] | None = None
    """Maps the scalars (batch, head, query, key) to True if the key may be attended to."""

    def weighting(self, scale: float, dropout: float) -> Weighting:
        def score_mod(score: Tensor, *place: Tensor) -> Tensor:
            return self.score_mod(self.capped(score), *place) if self.score_mod else self.capped(score)

        return Weighting(scale, dropout, self.score_mod if self.cap is None else score_mod, self.mask_mod, self.sinks)

    def modify(self, scores: Tensor, where: Places) -> Tensor:
        scores = super().modify(scores, where)
        indices = *(torch.arange(size, device=scores.device) for size in scores.shape[:2]), *where
        with _IndexingByTensors():
            if self.score_mod:
                changed = _over_all(self.score_mod, 0)(scores, *indices)
                require(changed.dtype != torch.bool, "A score_mod must give a score. A mask_mod takes four arguments.")
                scores = changed.to(scores.dtype)
            if self.mask_mod:
                visible = _over_all(self.mask_mod)(*indices)
                require(visible.dtype == torch.bool, f"A mask_mod must give True or False, not {visible.dtype}.")
                scores = scores.masked_fill(~visible, -torch.inf)
        return scores

    def weigh(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        if self.sinks is not None:
            return super().weigh(scores, mask)
        # The user's functions may have hidden every key of a query, which the mask does not show.
        scores = hide(scores, mask)
        sees_a_key = scores.amax(-1, keepdim=True) != -torch.inf
        return super().weigh(scores.where(sees_a_key, 0), None) * sees_a_key


def _over_all(function: Callable[..., Tensor], *leading: int) -> Callable[..., Tensor]:
    """Maps a function of scalars over the batch, the heads, the queries and the keys."""
    for axis in reversed(range(4)):
        function = torch.vmap(function, (*leading, *(0 if other == axis else None for other in range(4))))
    return function


class _IndexingByTensors(TorchFunctionMode):
    """Lets `table[head]` work under vmap, which forbids turning a tensor into a number. It also refuses branches."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require(func is not Tensor.__bool__, "A score_mod or mask_mod takes &, | and torch.where for and, or and if.")
        if func is Tensor.__getitem__:
            indices = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
            if all(isinstance(index, Tensor) for index in indices):
                return torch.ops.aten.index(args[0], indices)
        return func(*args, **(kwargs or {}))


def softmax_step(core: CoreConfig) -> nn.Module:
    return ExplicitAttention(core) if core.attention_sinks or core.score_cap else SoftmaxAttention(core)


def is_flex(found: Any) -> bool:
    """Tells whether a user's step is in FlexAttention's style.

    Such a step compares positions within one sequence, so it serves only self-attention.
    """
    return issubclass(found, FlexStep) if isinstance(found, type) else True


def own_step(found: Any, core: CoreConfig, args: dict[str, Any]) -> nn.Module:
    """Builds an attention step from a user's class, score_mod or mask_mod."""
    name = getattr(found, "__name__", repr(found))
    if isinstance(found, type) and issubclass(found, nn.Module):
        for option in ("attention_sinks", "score_cap"):
            is_lost = getattr(core, option) and not issubclass(found, ExplicitAttention)
            require(not is_lost, f"model.core.{option} is part of the step that {name} replaces: leave one out.")
        return instantiate(found, (core,), args)
    require(inspect.isfunction(found), f"{name} is no Module class, score_mod or mask_mod.")
    parameters = inspect.signature(found).parameters
    require(args.keys() <= parameters.keys(), f"{name} does not take all of {args}. See its args.")
    count = sum(p.default is p.empty and p.name not in args for p in parameters.values())
    require(count in (4, 5), f"{name} needs {count} arguments, where a score_mod takes 5 and a mask_mod 4.")
    step = FlexStep(core)
    setattr(step, "score_mod" if count == 5 else "mask_mod", partial(found, **args))
    return step


def step_output(result: Tensor | tuple[Tensor, Tensor | None]) -> Tensor:
    """Returns the output of a step, which may have returned its weights too."""
    return result[0] if isinstance(result, tuple) else result


def run_step(step: nn.Module, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility) -> Tensor:
    return checked_step_output(step, step(query, key, value, visibility), query, key)


def checked_step_output(step: nn.Module, result: Any, query: Tensor, key: Tensor) -> Tensor:
    """Returns the output in a step's result. Anything else but weights, such as a loss, is refused and not dropped."""
    output, *rest = result if isinstance(result, tuple) and result else (result,)
    if len(rest) > 1:
        fault = f" returns {len(result)} values"
    elif not isinstance(output, Tensor):
        fault = f"'s output is a {type(output).__name__}"
    elif output.shape != query.shape:
        fault = f"'s output has the shape {tuple(output.shape)}, and not the queries', {tuple(query.shape)}"
    elif rest and rest[0] is not None and getattr(rest[0], "shape", ())[2:] != (query.shape[2], key.shape[2]):
        fault = "'s second value is not its weights"
    else:
        return output
    raise InputError(
        f"{type(step).__name__}{fault}: return the output, or the output and the (batch, heads, queries, keys) "
        "weights. For a loss of its own, call triptych.add_loss."
    )
