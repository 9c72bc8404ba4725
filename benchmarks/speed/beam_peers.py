"""Beam search in transformers and CTranslate2. They are timed from ids to ids, so their tokenising is free."""

import json
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.speed import operations
from benchmarks.speed.job import Job, measurement
from benchmarks.speed.machine import DTYPES, precisions, survey, timed
from benchmarks.speed.marian import END, PAD
from triptych._support.allocator import keep_some_freed_memory
from triptych.core.attention import without_cudnn

BEAM, WARM_UP = 5, 16
_BATCHES = (32, 64, 128)
"""Sentences at once. The last is Triptych's default."""

Sentences = list[list[int]]
Search = Callable[[Sentences, int], Sentences]
"""Translates one batch, in at most so many tokens."""


def read_test(job: Job) -> dict[str, Any]:
    return json.loads((job.folder / "test.json").read_bytes())


def measured(job: Job, outputs: Sentences, seconds: float) -> dict[str, Any]:
    test = read_test(job)
    pairs = [(len(source), len(output) + 1) for source, output in zip(test["sources"], outputs, strict=True)]
    return measurement(len(pairs), operations.translator(test["shape"], pairs, BEAM), seconds)


def in_batches(search: Search, sources: Sentences, size: int, *, by_length: bool = True) -> Sentences:
    order = sorted(range(len(sources)), key=lambda i: -len(sources[i]) * by_length)
    found = {}
    for start in range(0, len(order), size):
        batch = [sources[i] for i in order[start : start + size]]
        limit = 3 * (max(map(len, batch)) - 1) + 20  # This is Triptych's usual limit for the longest.
        found.update(zip(order[start : start + size], search(batch, limit), strict=True))
    return [found[i] for i in range(len(sources))]


def _run(job: Job, search: Search, size: int = _BATCHES[-1], *, by_length: bool = True) -> dict[str, Any]:
    from tokenizers import Tokenizer

    sources = read_test(job)["sources"]
    in_batches(search, sources[:WARM_UP], size, by_length=by_length)
    outputs, seconds = timed(job.device, lambda: in_batches(search, sources, size, by_length=by_length))
    texts = Tokenizer.from_file(str(job.folder / "run" / "model" / "tokenizer.json")).decode_batch(outputs)
    return measured(job, outputs, seconds) | {"outputs": [" ".join(text.split()) for text in texts]}


def marian_search(job: Job, attention: str | None = None, precision: str = "fp32") -> Search:
    from transformers import MarianMTModel

    model = MarianMTModel.from_pretrained(job.folder / "marian", attn_implementation=attention, dtype=DTYPES[precision])
    model.to(job.device)

    def search(batch: Sentences, limit: int) -> Sentences:
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, batch)), batch_first=True).to(job.device)
        with without_cudnn():  # It would build a plan for each length.
            found = model.generate(ids, attention_mask=ids != PAD, num_beams=BEAM, max_new_tokens=limit).tolist()
        return [row[1 : row.index(END) if END in row else None] for row in found]

    return search


def ctranslate2_search(job: Job) -> Search:
    from ctranslate2 import Translator

    folder = str(job.folder / "ctranslate2")
    translator = Translator(folder, job.device, compute_type="float32", intra_threads=torch.get_num_threads())

    def search(batch: Sentences, limit: int) -> Sentences:
        tokens = [list(map(str, source)) for source in batch]
        found = translator.translate_batch(tokens, beam_size=BEAM, max_decoding_length=limit)
        return [list(map(int, result.hypotheses[0])) for result in found]

    return search


def find_best(job: Job) -> dict[str, Any]:
    keep_some_freed_memory()
    by_length = sorted(read_test(job)["sources"], key=len)
    typical = by_length[len(by_length) // 2 :][: _BATCHES[-1]]

    def seconds(attention: str, precision: str, size: int = _BATCHES[1]) -> float:
        search = marian_search(job, attention, precision)
        return min(timed(job.device, lambda: in_batches(search, typical, size))[1] for _ in range(2))

    found = survey(job.device, seconds, precisions(job.device), "fp32")
    found["best"]["batch"] = min(_BATCHES, key=lambda size: seconds(**found["best"], size=size))
    return found


def best(job: Job) -> dict[str, Any]:
    keep_some_freed_memory()  # As Triptych does.
    return _run(job, marian_search(job, job.best["attention"], job.best["precision"]), job.best["batch"])


def documented(job: Job) -> dict[str, Any]:
    return _run(job, marian_search(job), _BATCHES[0], by_length=False)


def ctranslate2(job: Job) -> dict[str, Any]:
    keep_some_freed_memory()
    return _run(job, ctranslate2_search(job))
