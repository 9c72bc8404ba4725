"""Computes exp and its relatives on vectors, to within a few roundings of fp32. The C library has scalars only."""

import math
from collections.abc import Sequence

from triptych.core.kernels.compiler.values import FLOAT, INT32, Value, as_value, intrinsic, maximum, minimum, where

_LN2_HIGH = 355 / 512
"""ln 2 in two parts, of which the first times a small integer is exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23
"""Adding this rounds a float to an integer, which then lies in the lowest bits."""


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients start with the constant term."""
    total = as_value(float(coefficients[-1]))
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + float(coefficient)
    return total


def exp(x: Value) -> Value:
    """Splits x into n ln 2 + r, and multiplies the series of exp(r) by 2ⁿ. Below about -87 it gives exactly 0."""
    x = minimum(maximum(x, -88.0), 89.0)
    rounded = x * math.log2(math.e) + (_ROUNDER + 127)
    n = rounded - (_ROUNDER + 127)
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    return polynomial(r, [1 / math.factorial(k) for k in range(7)]) * (rounded.view(INT32) << 23).view(FLOAT)


def log(x: Value) -> Value:
    """Splits x into 2ⁿ m, with m near 1."""
    n = ((x.view(INT32) + (0x3F800000 - 0x3F3504F3)) >> 23) - 127
    m = (x.view(INT32) - (n << 23)).view(FLOAT)
    found = n * math.log(2) + _twice_atanh((m - 1) / (m + 1), terms=5)
    return where((x > 0) & (x < math.inf), found, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


def _twice_atanh(z: Value, terms: int) -> Value:
    """Sums the series of log((1 + z) / (1 - z))."""
    return z * polynomial(z * z, [2 / (2 * k + 1) for k in range(terms)])


def log1p(x: Value) -> Value:
    return where(abs(x) < 0.25, _twice_atanh(x / (2 + x), terms=5), log(1 + x))


def softplus(x: Value) -> Value:
    small = exp(-abs(x))
    return maximum(x, 0.0) + _twice_atanh(small / (2 + small), terms=7)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def tanh(x: Value) -> Value:
    series = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return where(abs(x) < 0.3, series, 1 - 2 / (1 + exp(2 * x)))


def normal_density(x: Value) -> Value:
    return exp(x * x * -0.5) * (2 * math.pi) ** -0.5


def normal_distribution(x: Value) -> Value:
    """Follows formula 26.2.17 of Abramowitz and Stegun, whose error is below 7.5e-8."""
    t = 1 / (1 + 0.2316419 * abs(x))
    tail = normal_density(x) * t * polynomial(t, [0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429])
    return where(x < 0, tail, 1 - tail)


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)
