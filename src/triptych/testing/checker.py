"""Puts a step or a mixer through the checks that apply to it, at several lengths and in both modes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triptych._support.plugins import entries, instantiate
from triptych.core import CoreConfig, Mixer, Visibility
from triptych.core.mixers import OPTIONS, find_mixer, without_declined
from triptych.core.positions import Alibi
from triptych.core.steps import is_flex, own_step
from triptych.errors import InputError, listing, require
from triptych.testing.crashes import message_of, type_and_line
from triptych.testing.gradients import reference_checks, weights_without_gradient
from triptych.testing.invariants import (
    CAUSALITY,
    CRASH,
    FOLLOW_FROM_A_LEAK,
    MIXER_CHECKS,
    STEP_CHECKS,
    UNUSED_WEIGHTS,
    WINDOW,
    WINDOW_CHECKS,
    WINDOWED,
    Check,
    Checks,
    Invariant,
    Pairs,
    Violation,
    reach,
)
from triptych.testing.layers import Layer, MixerLayer, StepLayer
from triptych.testing.leaks import CAUSAL, SHORT, mode_of, own_randomness, seed_all, unrounded

LENGTHS = (SHORT, 32, 67, 263, 521)
"""The checks run at these lengths. One fills the usual chunks exactly, and the longer ones end in a partial chunk."""
_MOST_SCORES = 2**25
"""A class may build one example's whole attention matrices, so the checks stay short enough for this many scores."""
_CPU = torch.device("cpu")
_TURNED_ON = {"rotary": "rotary", "position_bias": "alibi", "key_value_heads": 1, "attention_dropout": 0.5}
_TURNED_ON |= {"qk_norm": True, "gated_output": True, "attention_sinks": True, "score_cap": 0.5}


def broken_invariants(
    found: Any,
    args: dict[str, Any],
    core: CoreConfig,
    kinds: Collection[str],
    tolerance: float = 1e-4,
    *,
    length: int,
    every_option: bool = False,
    device: torch.device | None = None,
    reference: Callable[..., Any] | None = None,
) -> list[Violation]:
    """Lists the invariants that a user's class or function breaks, and its crashes.

    A wrong return type or shape is an InputError, and so is a positive log decay.
    With `every_option`, a mixer is checked under each option that it honours, though `core` has it off.
    Without a `device`, the checks run on the CPU, unless the class needs a GPU.
    """
    windows = [window for window in entries(core.window) if window]
    core = replace(core, window=min(windows, default=None))
    device = device or _where_it_runs(found, args, core, kinds)
    with own_randomness(device), unrounded(device):
        if _is_mixer(found):
            options = [
                name for name in OPTIONS if name in found.honours and (every_option or OPTIONS[name].is_on(core))
            ]
            core = without_declined(found, core)
            return _check_mixer(found, args, core, kinds, options, tolerance, length, device, reference)
        kinds = set(kinds) - {"cross"} if is_flex(found) else kinds
        step = StepLayer(own_step(found, core, args), core, kinds, tolerance, device)
        has_window = core.window is not None and set(kinds) != {"cross"}
        checks = {invariant: check for invariant, check in STEP_CHECKS.items() if has_window or invariant != WINDOWED}
        failures = list(_failures(step, checks | reference_checks(reference), length).values())
        if set(kinds) != {"cross"} and not failures:
            failures = _ignored_biases(step, core, CAUSAL if set(kinds) == {"decoder"} else Visibility())
        return failures + _unused_weights([step], length, failures)


def _is_mixer(found: Any) -> bool:
    return isinstance(found, type) and issubclass(found, Mixer)


def _where_it_runs(found: Any, args: dict[str, Any], core: CoreConfig, kinds: Collection[str]) -> torch.device:
    """Prefers the CPU, whose rounding allows finer checks. A class that raises there gets the GPU, if there is one."""
    gpu = torch.accelerator.current_accelerator(check_available=True)
    if gpu is None:
        return _CPU
    layer: Layer
    try:
        with own_randomness(), unrounded(_CPU):
            if _is_mixer(found):
                kind, own = next(kind for kind in found.kinds if kind in kinds), without_declined(found, core)
                layer = MixerLayer(instantiate(found, (own, kind, 0), args), own, [kind], 0, _CPU)
            else:
                layer = StepLayer(own_step(found, core, args), core, kinds, 0, _CPU)
            layer(*layer.inputs(1, SHORT), Visibility(causal="decoder" in layer.kinds))
    except Exception:
        return gpu
    return _CPU


def _ignored_biases(step: StepLayer, core: CoreConfig, plain: Visibility) -> list[Violation]:
    """Tries each kind of bias that `core` would hand to the step."""
    biased = {}
    if OPTIONS["position_bias"].is_on(core):
        biased["position bias"] = replace(plain, position_bias=Alibi(core).to(step.device))
    if any(find_mixer(entry).adds_score_bias for entry in core.mixers):
        biased["score bias"] = replace(plain, score_bias=_by_distance)
    inputs = step.inputs(1, SHORT)
    return [
        Violation(Invariant(name, "it is ignored"))
        for name, visibility in biased.items()
        if torch.equal(step(*inputs, visibility), step(*inputs, plain))
    ]


def _by_distance(queries: Tensor, keys: Tensor) -> Tensor:
    return (queries[:, None] - keys).abs()[None, None] / -2


def _check_mixer(
    mixer: type[Mixer],
    args: dict[str, Any],
    core: CoreConfig,
    kinds: Collection[str],
    options: Collection[str],
    tolerance: float,
    length: int,
    device: torch.device,
    reference: Callable[..., Any] | None,
) -> list[Violation]:
    def layer(kind: str, **changes: Any) -> MixerLayer:
        seed_all(0, device)
        own = replace(core, **changes)
        return MixerLayer(instantiate(mixer, (own, kind, 0), args), own, [kind], tolerance, device)

    used = [kind for kind in mixer.kinds if kind in kinds]
    require(used, f"{mixer.__name__} is for {listing(mixer.kinds)} only, so there is nothing to check.")
    failures: dict[Invariant, Violation] = {}
    for kind in used:
        failures = _failures(layer(kind), MIXER_CHECKS | reference_checks(reference), length) | failures
        if "window" in options:
            failures = _failures(layer(kind, window=WINDOW), WINDOW_CHECKS, 67) | failures
    unused = _unused_weights([layer(kind) for kind in used], length, failures.values())
    if failures:
        return [*failures.values(), *unused]
    for option in options:
        if option == "window":
            continue
        setting, off, _ = OPTIONS[option]
        try:
            plain, turned_on = (layer(used[0], **{setting: value}) for value in (off, _TURNED_ON[option]))
        except InputError:  # The option conflicts with another setting of `core`.
            continue
        (x,), visibility = plain.inputs(1, SHORT), Visibility(causal=used[0] == "decoder")
        is_same = torch.equal(plain(x, visibility), turned_on(x, visibility))
        if is_same and reach(plain, x, visibility, 0, -1) and (option, core.heads) != ("key_value_heads", 1):
            ignored = Invariant("honours", f"it lists {option}, and ignores it")
            failures[ignored] = Violation(ignored)
        if setting == "positions" and _TURNED_ON[option] != core.positions:
            for kind in used:
                failures = _failures(layer(kind, positions=_TURNED_ON[option]), MIXER_CHECKS, SHORT) | failures
    return [*failures.values(), *unused]


def _unused_weights(layers: Sequence[Layer], length: int, failures: Collection[Violation]) -> list[Violation]:
    try:
        names = weights_without_gradient(layers, _lengths(layers[0], length))
    except InputError:
        raise
    except Exception as error:
        crash = _crash(error, UNUSED_WEIGHTS)
        return [] if any(failure.invariant == crash.invariant for failure in failures) else [crash]
    return [Violation(UNUSED_WEIGHTS, listing(names))] if names else []


def _lengths(step: Layer, length: int) -> list[int]:
    longest = max(2, min(length, int((_MOST_SCORES / step.core.heads) ** 0.5)))
    return sorted({min(tokens, longest) for tokens in LENGTHS} | {longest})


def _failures(step: Layer, checks: Checks, length: int) -> dict[Invariant, Violation]:
    chosen = {invariant: check for invariant, (used_in, check) in checks.items() if set(used_in) & set(step.kinds)}
    failures: dict[Invariant, Violation] = {}
    for tokens in _lengths(step, length):
        inputs = step.inputs(3 if tokens < 100 else 1, tokens)
        for training in (False, True):
            step.module.train(training)
            for invariant, check in chosen.items():
                if invariant not in failures and (found := _violation(invariant, check, step, inputs)):
                    evidence = f"{found.evidence}, {mode_of(step.module)} at length {tokens}"
                    failures.setdefault(found.invariant, Violation(found.invariant, evidence))
    if CAUSALITY in failures:
        failures = {broken: found for broken, found in failures.items() if chosen.get(broken) not in FOLLOW_FROM_A_LEAK}
    # The invariants come in the order of the checks, and then the crashes.
    return {invariant: failures[invariant] for invariant in chosen if invariant in failures} | failures


def _violation(invariant: Invariant, check: Check, step: Layer, inputs: Sequence[Tensor]) -> Violation | None:
    try:
        evidence = _evidence(check(step, *inputs), step.allowed_gap)
    except InputError:
        raise
    except Exception as error:
        return _crash(error, invariant)
    return Violation(invariant, evidence) if evidence else None


def _crash(error: Exception, checked: Invariant) -> Violation:
    """Crashes of one type on one line count as one, however many checks meet them."""
    return Violation(Invariant(CRASH, type_and_line(error)), f"{message_of(error)}, while checking {checked.name}")


def _evidence(result: Pairs | str | None, tolerance: float) -> str | None:
    """Says what a check found wrong, or returns None if it passed."""
    if result is None or isinstance(result, str):
        return result
    # Large outputs round coarsely, so a gap counts relative to them.
    gaps = [((found - wanted).abs().max() / wanted.abs().max().clamp(min=1)).detach() for found, wanted in result]
    gap = torch.stack([torch.zeros(()), *(gap.cpu() for gap in gaps)]).max()
    if gap.isnan():
        return "the output is NaN"
    return f"by up to {gap:.2g}" if gap > tolerance else None
