"""Writes IMDB's training reviews as splits that share few films, to tune on.

python -m benchmarks.imdb_by_film imdb/train.parquet imdb-by-film

The test reviews are of other films than the training ones, so a split at random rewards a model for learning names.
A film's reviews of one class are neighbouring rows: every fifth run of rows is held out.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

_RUN = 125


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    reviews = pq.read_table(options.train)
    is_held_out = np.arange(len(reviews)) // _RUN % 5 == 2
    options.output.mkdir(parents=True, exist_ok=True)
    pq.write_table(reviews.filter(~is_held_out), options.output / "train.parquet")
    pq.write_table(reviews.filter(is_held_out), options.output / "validation.parquet")


if __name__ == "__main__":
    main()
