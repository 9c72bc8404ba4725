"""Writes expressions.csv: nested operations on lists of digits, each with its value."""

import csv
import random
from pathlib import Path

COUNT, FEWEST_TOKENS, MOST_TOKENS, DEPTH = 16_000, 8, 24, 3
OPERATIONS = {"MAX": max, "MIN": min, "FIRST": lambda values: values[0], "LAST": lambda values: values[-1]}


def expression(chance: random.Random, depth: int) -> tuple[list[str], int]:
    if depth < DEPTH and (depth == 0 or chance.random() < 0.6):
        digit = chance.randrange(10)
        return [str(digit)], digit
    name = chance.choice(list(OPERATIONS))
    parts = [expression(chance, depth - 1) for _ in range(chance.randint(2, 4))]
    tokens = [name, *(token for part, _ in parts for token in part), "END"]
    return tokens, OPERATIONS[name]([value for _, value in parts])


def main() -> None:
    chance, rows = random.Random(0), {}
    while len(rows) < COUNT:
        tokens, value = expression(chance, DEPTH)
        if FEWEST_TOKENS <= len(tokens) <= MOST_TOKENS:
            rows[" ".join(tokens)] = value
    with Path(__file__).with_name("expressions.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([("text", "label"), *rows.items()])


if __name__ == "__main__":
    main()
