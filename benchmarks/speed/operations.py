"""The arithmetic that a forward pass cannot avoid, on real tokens alone. Every contender is credited with the same."""

from collections.abc import Iterable, Mapping

Shape = Mapping[str, int]
"""width, heads, layers and feedforward, whether that is gated, and the sizes that the data decides."""


def stack(shape: Shape, tokens: int, *, causal: bool = False) -> float:
    width, pairs = shape["width"], tokens * (tokens + 1) / 2 if causal else tokens**2
    feedforward = (3 if shape.get("gated") else 2) * shape["feedforward"]
    return 2 * shape["layers"] * width * (tokens * (4 * width + feedforward) + 2 * pairs)


def classifier(shape: Shape, lengths: Iterable[int]) -> float:
    """Only the CLS token needs the last feed-forward layer."""
    return sum(stack(shape, tokens) - 4 * (tokens - 1) * shape["width"] * shape["feedforward"] for tokens in lengths)


def language_model(shape: Shape, tokens: int) -> float:
    return stack(shape, tokens, causal=True) + 2 * tokens * shape["width"] * shape["vocabulary"]


def translator(shape: Shape, pairs: Iterable[tuple[int, int]], beam: int = 1) -> float:
    cross = 4 * shape["layers"] * shape["width"]
    return sum(
        stack(shape, source)
        + cross * source * shape["width"]
        + beam * (language_model(shape, target) + cross * target * (shape["width"] + source))
        for source, target in pairs
    )
