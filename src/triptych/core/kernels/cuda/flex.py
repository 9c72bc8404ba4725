"""Runs score and mask functions, windows and biases through compiled FlexAttention, which skips masked blocks."""

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.overrides import TorchFunctionMode

from triptych._support.hardware import full_precision
from triptych._support.private_torch import compiling_a_kernel, is_compilers_error
from triptych.core.kernels.cuda import gate
from triptych.core.kernels.mods import Mod, Mods, can_fold, fold
from triptych.core.visibility import Visibility

Attention = Callable[[Tensor, Tensor, Tensor, Visibility], Tensor]

_BLOCK = 128
"""Within one block there is nothing to skip, and torch would take its decoding kernel, which was not checked."""
_NARROWEST = 16
_CHECKED_QUERIES, _CHECKED_CACHE = 300, 37
_MOST_GRAPHS = 128
"""Every variant of attention is a graph of the same function, and torch would stop compiling after eight."""
_ONE_STAGE = "FlexAttention in one stage"
_OPTIONS = {"FlexAttention": None, _ONE_STAGE: {"num_stages": 1}}
"""Each stage holds a tile of every tensor that a function looks up, and three can outgrow a card's shared memory."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visibility: Visibility,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    plain: Attention,
) -> Tensor | None:
    """Computes softmax attention on (batch, heads, tokens, width) tensors. With None, the caller uses `plain`.

    Scores are scaled by 1/√width, passed through `score_mod`, and then biased. The two functions get a query's index
    within the sequence, in which the queries are last.
    """
    if not gate.is_on_gpu(query) or min(query.shape[-2], key.shape[-2]) <= _BLOCK:
        return None
    extras = score_mod, mask_mod, visibility.window, visibility.position_bias, visibility.score_bias
    if all(extra is None for extra in extras):  # scaled_dot_product_attention has kernels for the rest.
        return None
    return gate.outside_graphs(_attend, query, key, value, visibility, Mods(score_mod, mask_mod), plain)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, own: Mods, plain: Attention
) -> Tensor | None:
    widths, dtype = (key.shape[-1], value.shape[-1]), gate.autocast_dtype(query.device) or value.dtype
    if reason := _why_unsupported(query, key, value, visibility):
        gate.say_once(f"Attention does not use FlexAttention {reason}.")
        return None
    if visibility.key_mask is not None:
        visibility = replace(visibility, key_mask=visibility.key_mask.expand(len(query), -1))
    with torch.autocast(query.device.type, enabled=False):
        try:
            mods, trace = _traced(query, key, visibility, own)
        except Exception as error:  # The plain form says what is wrong with a user's function.
            gate.say_once(f"Attention does not use FlexAttention for a function, since {gate.describe_error(error)}.")
            return None
        variant = trace.fingerprint(), torch.is_grad_enabled()
        for name, *stand_in in (("FlexAttention", _ONE_STAGE), (_ONE_STAGE,)):
            kernel = gate.Kernel(name, query.device, gate.precision_of(dtype), query.shape[1], widths, variant)
            inputs = query, key, value, visibility, own, plain, dtype, trace.captured
            if gate.is_trusted(kernel, functools.partial(_run_both, name, *inputs), *stand_in):
                break
        else:
            return None
        try:
            return _call(name, query.to(dtype), key.to(dtype), value.to(dtype), visibility, own, mods)
        except Exception as error:
            # A new shape can need another graph. Other errors, such as checkpointing's signal to stop, must pass.
            if not is_compilers_error(error):
                raise
            gate.turn_down(kernel, gate.describe_error(error))
            return None


def _why_unsupported(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility) -> str | None:
    if torch.float64 in (query.dtype, key.dtype, value.dtype):
        return "in fp64"
    if min(key.shape[-1], value.shape[-1]) < _NARROWEST:
        return f"for heads that are narrower than {_NARROWEST}"
    if not query.shape[:2] == key.shape[:2] == value.shape[:2]:
        return "when queries, keys and values are broadcast"
    return None if can_fold(visibility) else "for a score bias that has no method `at`"


@functools.cache
def _compiled() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """With dynamic shapes from the start, the graph that was checked on a short input serves the long ones too."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    compile_ = functools.partial(torch.compile, dynamic=True, fullgraph=True)
    return compile_(create_block_mask), compile_(flex_attention)


def _call(
    name: str, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, own: Mods, mods: Mods
) -> Tensor:
    create_block_mask, flex_attention = _compiled()
    # A block mask is shared by the examples or the heads that it cannot tell apart.
    batch = len(query) if own.mask or visibility.key_mask is not None else None
    heads = query.shape[1] if own.mask else None
    sizes = batch, heads, query.shape[2], key.shape[2]
    with compiling_a_kernel(_MOST_GRAPHS):
        blocks = create_block_mask(mods.mask, *sizes, query.device) if mods.mask else None
        # A graph is compiled for its inputs' strides, so all inputs get those of the checked ones.
        inputs = query.contiguous(), key.contiguous(), value.contiguous()
        return flex_attention(*inputs, mods.score, blocks, kernel_options=_OPTIONS[name])


def _run_both(
    name: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visibility: Visibility,
    own: Mods,
    plain: Attention,
    dtype: torch.dtype,
    captured: list[Tensor],
) -> tuple[gate.Results, gate.Results]:
    """Runs both forms on random inputs. They are a prefix of the real shape, since functions may index real tensors.

    Without gradients torch compiles another kernel, which has only an output to compare.
    """
    if _derive_from_each_other(captured):  # Their gradients would use up a part of the graph that the run needs.
        raise NotImplementedError("one captured tensor derives from another, so their gradients cannot be checked")
    queries = min(query.shape[2], _CHECKED_QUERIES)
    keys = min(key.shape[2], queries + _CHECKED_CACHE * (key.shape[2] > query.shape[2]))
    generator = torch.Generator().manual_seed(0)
    drawn = {
        f"the {name}": gate.draw(generator, *x.shape[:2], tokens, x.shape[3]).to(x.device)
        for name, x, tokens in (("queries", query, queries), ("keys", key, keys), ("values", value, keys))
    }
    if visibility.key_mask is not None:
        ends = keys // torch.arange(1, len(query) + 1, device=key.device)[:, None] - 1
        visibility = replace(visibility, key_mask=torch.arange(keys, device=key.device) < ends)

    def fast(query: Tensor, key: Tensor, value: Tensor, visibility: Visibility) -> Tensor:
        return _call(name, query, key, value, visibility, own, fold(query, key, visibility, own))

    def results(form: Attention, dtype: torch.dtype) -> gate.Results:
        leaves = {name: x.to(dtype, copy=True).requires_grad_(torch.is_grad_enabled()) for name, x in drawn.items()}
        outputs = {"the output": form(*leaves.values(), visibility)}  # type: ignore[call-arg, arg-type]
        if not torch.is_grad_enabled():
            return outputs
        leaves |= {f"captured tensor {number}": x for number, x in enumerate(captured, 1)}
        return gate.with_gradients(outputs, leaves)

    with full_precision(query.device):
        expected = results(plain, torch.float32)
    return results(fast, dtype), expected


def _derive_from_each_other(tensors: list[Tensor]) -> bool:
    if not torch.is_grad_enabled():
        return False
    ancestors, waiting = set[Node](), [x.grad_fn for x in tensors if x.grad_fn]
    while waiting:
        parents = {parent for parent, _ in waiting.pop().next_functions if parent} - ancestors
        ancestors |= parents
        waiting += parents
    return any(get_gradient_edge(x).node in ancestors for x in tensors)


class _Trace(TorchFunctionMode):
    """Records the operations that some code runs, and the tensors from outside it whose gradients they need."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[str] = []
        self.captured: list[Tensor] = []
        self._known: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__" and not isinstance(attribute := func(*args), Tensor):  # Such as a shape.
            return attribute
        self.operations.append(name)
        for x in _tensors([args, list((kwargs or {}).values())]):
            if x.requires_grad and id(x) not in self._known:
                self._known[id(x)] = x
                self.captured.append(x)
        if func is Tensor.__getitem__:
            indices = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
            if all(isinstance(index, Tensor) for index in indices):  # Indexing by a scalar would wait for the GPU.
                func, args = torch.ops.aten.index, (args[0], indices)
        result = func(*args, **(kwargs or {}))
        self._known |= {id(x): x for x in _tensors(result)}
        return result

    def fingerprint(self) -> Hashable:
        return tuple(self.operations), tuple((x.dtype, x.ndim) for x in self.captured)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _traced(query: Tensor, key: Tensor, visibility: Visibility, own: Mods) -> tuple[Mods, _Trace]:
    """Folds the functions and calls them once. They may be new closures, so only what they do identifies them."""
    indices = [query.new_zeros((), dtype=torch.int32)] * 4
    score = query.new_zeros((), dtype=torch.float32)
    with _Trace() as trace:
        mods = fold(query, key, visibility, own)
        if mods.score:
            mods.score(score, *indices)
        if mods.mask:
            mods.mask(*indices)
    return mods, trace
