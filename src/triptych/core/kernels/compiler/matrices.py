"""Works on small matrices inside a kernel: products, copies and transposes."""

from collections.abc import Sequence

from triptych.core.kernels.compiler import machine
from triptych.core.kernels.compiler.arrays import Array
from triptych.core.kernels.compiler.control import Variable, blocks, loop
from triptych.core.kernels.compiler.values import Value, as_value, power_of_two


def total(terms: Sequence[Value]) -> Value:
    """Adds in two chains, since each addition waits for the one before it."""
    if len(terms) < 4:
        return sum(terms[1:], terms[0])
    return sum(terms[2::2], terms[0]) + sum(terms[3::2], terms[1])


def sums(rows: Sequence[Value]) -> Value:
    """Returns the vector of each row's sum. Halving all the rows together takes far fewer shuffles than one by one."""
    count, size = len(rows), min(16, power_of_two(rows[0].width))
    rows = [total([_part(row, start, size) for start in range(0, row.width, size)]) for row in rows]
    rows += [as_value(0.0, size)] * (max(size, power_of_two(count)) - count)
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [a.shuffle(range(0, 2 * size, 2), b) + a.shuffle(range(1, 2 * size, 2), b) for a, b in pairs]
    while len(rows) > 1:
        rows = [a.shuffle(range(2 * a.width), b) for a, b in zip(rows[::2], rows[1::2], strict=True)]
    return _part(rows[0], 0, count)


def _part(row: Value, start: int, size: int) -> Value:
    """Returns `size` lanes from `start`, with zeros past the row's end."""
    return row.shuffle([min(lane, row.width) for lane in range(start, start + size)], as_value(0.0, row.width))


def transpose(target: Array, source: Array, rows: int, columns: int) -> None:
    """Writes the transpose of a (rows, columns) source."""
    size = 16 if machine.has("avx512f") else 8
    for top, height in blocks(rows, size):
        for left, width in blocks(columns, size):
            for number, column in enumerate(columns_of(source.at(top, left), height, width)):
                target[left + number, top].store(column)


def columns_of(source: Array, rows: int, columns: int) -> list[Value]:
    """Loads a small matrix by rows, and weaves those into its columns."""
    size = power_of_two(max(rows, columns))
    square = [_part(source[row].load(columns), 0, size) for row in range(rows)] + [as_value(0.0, size)] * (size - rows)
    woven = [lane // 2 + size * (lane % 2) for lane in range(2 * size)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(square[: size // 2], square[size // 2 :], strict=True)
        square = [a.shuffle(order, b) for a, b in pairs for order in (woven[:size], woven[size:])]
    return [_part(column, 0, rows) for column in square[:columns]]


def copy(target: Array, source: Array, rows: Value | int, width: int, scale: Value | None = None) -> None:
    for row in loop(rows):
        value = source[row].load(width)
        target[row].store(value if scale is None else value * scale)


def fill(target: Array, first: Value | int, stop: Value | int, width: int, number: float = 0.0) -> None:
    for row in loop(first, stop):
        target[row].store(number, width)


def widest_row() -> int:
    """Returns the width at which `multiply` makes the best use of the registers."""
    return machine.register_floats() // 8


def multiply(
    target: Array, left: Array, right: Array, rows: Value | int, depth: Value | int, width: int, *, add: bool = False
) -> None:
    """Computes (rows, depth) times (depth, width). `left` may be transposed.

    It works on 4 or 8 rows at once. Where `rows` is a Value, the arrays must reach to the next multiple of 8.
    """
    for column, size in blocks(width, widest_row()):
        height = 4 if 2 * size > widest_row() else 8
        strips = blocks(rows, height) if isinstance(rows, int) else ((top, height) for top in loop(0, rows, height))
        for top, count in strips:
            totals = [Variable(target[top + row, column].load(size) if add else 0.0, size) for row in range(count)]
            for index in loop(depth):
                vector = right[index, column].load(size)
                for row, running in enumerate(totals):
                    running.value += left.at(top)[row, index].load() * vector
            for row, running in enumerate(totals):
                target[top + row, column].store(running.value)
