"""Time and memory of preparing short documents, small images and running text, which it generates. Linux only.

python -m benchmarks.data_scaling [--documents 1000000] [--images 200000] [--text 100 1000]
"""

import argparse
import contextlib
import csv
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from triptych.data.stored_tokenizer import load_tokenizer
from triptych.data.tokenizer import TOKENIZER_FILE, Tokenizer

ROOT = Path(__file__).parents[1]
WORDS, CLASSES = 50_000, 100


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """The peak of private memory over all of the command's processes. Mapped files, which can be dropped, are not."""
    examples: int


def random_words(random: np.random.Generator) -> np.ndarray:
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    return np.array(["".join(random.choice(letters, length)) for length in random.integers(2, 10, WORDS)], object)


def running_text() -> Iterator[str]:
    """Documents of ten paragraphs, in the same words as the short ones."""
    words = random_words(random := np.random.default_rng(0))
    while True:
        yield ".\n".join(map(" ".join, words[(WORDS ** random.random((10, 80))).astype(int) - 1].tolist()))


def write_text(folder: Path, megabytes: int) -> None:
    """One file of JSON lines."""
    folder.mkdir()
    with (folder / "train.jsonl").open("wb") as file:
        for text in itertools.takewhile(lambda _: file.tell() < megabytes * 10**6, running_text()):
            file.write(json.dumps({"text": text}).encode() + b"\n")


def write_documents(folder: Path, count: int) -> None:
    """One CSV file, with 10 to 30 words a document. The words are random letters, with Zipf's frequencies."""
    words = random_words(random := np.random.default_rng(0))
    folder.mkdir()
    with (folder / "train.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for number in range(count):
            ranks = (WORDS ** random.random(random.integers(10, 31))).astype(int) - 1
            writer.writerow([" ".join(words[ranks]), f"class {number % 10}"])


def write_images(folder: Path, count: int, side: int) -> None:
    """A folder for each class, of JPEG files that hold smooth colour noise."""
    random = np.random.default_rng(0)
    for number in range(count):
        (place := folder / f"class {number % min(CLASSES, 2 + count // 50)}").mkdir(parents=True, exist_ok=True)
        noise = random.integers(0, 256, (1 + side // 4, 1 + side // 4, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((side, side)).save(place / f"{number}.jpg", quality=90)


def private_kilobytes(pid: int) -> int:
    """Of a process and its descendants."""
    total = 0
    with contextlib.suppress(OSError):  # It may have ended.
        total += sum(map(int, re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())))
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(private_kilobytes(int(child)) for child in children.read_text().split())
    return total


def prepare(config: str, folder: Path, cache: Path, *flags: str) -> Cost:
    command = [sys.executable, "-m", "src", "data", "--json", "--config", config, "--data.path", str(folder), *flags]
    environment = os.environ | {"TRIPTYCH_CACHE": str(cache)}
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=errors)
        while process.poll() is None:
            peak = max(peak, private_kilobytes(process.pid))
            time.sleep(0.05)
        seconds = time.perf_counter() - started
        output.seek(0), errors.seek(0)
        if process.returncode:
            sys.exit(f"This failed: {' '.join(command)}\n{errors.read().decode()}")
        return Cost(seconds, peak / 1024, sum(json.load(output)["splits"].values()))


def measure(what: str, config: str, folder: Path) -> str:
    """A row of the table."""
    cache = folder.with_name(f"{folder.name}-cache")
    first, again = prepare(config, folder, cache), prepare(config, folder, cache)
    size = sum(file.stat().st_size for file in cache.rglob("*")) / 2**20
    costs = [f"{cost.seconds:.0f} s, {cost.megabytes:,.0f} MB" for cost in (first, again)]
    return f"| {first.examples:,} {what} | {' | '.join(costs)} | {size:,.0f} MB |"


def measure_text(folder: Path, sizes: list[int]) -> Iterator[str]:
    """The table of running text, beside the time that the tokenizer alone would take on all cores."""
    sample = list(itertools.islice(running_text(), 4000))
    (folder / TOKENIZER_FILE).write_text(Tokenizer.train(sample, 32_000).to_json(), encoding="utf-8")
    tokenizer, started = load_tokenizer(folder), time.perf_counter()
    for start in range(0, len(sample), 500):
        tokenizer.encode(sample[start : start + 500])
    rate = sum(map(len, sample)) / 10**6 / (time.perf_counter() - started)
    flags = f"--data.tokenizer={folder / TOKENIZER_FILE}", "--data.vocabulary_size=null", "--data.max_length=1024"
    yield "\n| text | first time | from the cache | share of the tokenizer's own rate |\n| --- | --- | --- | --- |"
    for megabytes in sizes:
        write_text(text := folder / f"text-{megabytes}", megabytes)
        first, again = (prepare("language-model.yaml", text, folder / "text-cache", *flags) for _ in range(2))
        costs = [f"{cost.seconds:.0f} s, {cost.megabytes:,.0f} MB" for cost in (first, again)]
        yield f"| {megabytes:,} MB | {' | '.join(costs)} | {megabytes / first.seconds / rate:.0%} of {rate:.1f} MB/s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--documents", type=int, default=1_000_000, help="how many; 0 leaves them out")
    parser.add_argument("--images", type=int, default=200_000, help="how many; 0 leaves them out")
    parser.add_argument("--text", type=int, nargs="*", default=[100, 1000], help="sizes of running text, in MB")
    parser.add_argument("--side", type=int, default=32, help="of the images, in pixels")
    parser.add_argument("--folder", type=Path, help="where the data and its cache lie meanwhile")
    arguments = parser.parse_args()
    print("| data | first time | from the cache | size of the cache |\n| --- | --- | --- | --- |", flush=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as temporary:
        documents, images = (Path(temporary, name).resolve() for name in ("documents", "images"))
        if arguments.documents:
            write_documents(documents, arguments.documents)
            print(measure("documents", "documents.yaml", documents), flush=True)
        if arguments.images:
            write_images(images, arguments.images, arguments.side)
            print(measure(f"images of {arguments.side}×{arguments.side}", "vit.yaml", images), flush=True)
        for line in measure_text(Path(temporary).resolve(), arguments.text) if arguments.text else []:
            print(line, flush=True)


if __name__ == "__main__":
    main()
