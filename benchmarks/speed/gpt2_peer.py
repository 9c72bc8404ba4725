"""GPT-2's greedy continuations of one prompt at a time, in transformers."""

from collections.abc import Callable
from typing import Any

from benchmarks.speed import operations
from benchmarks.speed.job import Job, measurement
from benchmarks.speed.machine import DTYPES, survey, timed
from triptych._support.allocator import keep_some_freed_memory

MODEL = "openai-community/gpt2"
_SHAPE = {"width": 768, "layers": 12, "feedforward": 3072, "vocabulary": 50257}
PROMPTS = ["The history of the printing press begins", "To make a good loaf of bread, you first need"]
NEW_TOKENS = 80

Continue = Callable[[str, int], str]
Encode = Callable[[str], list[int]]


def generate(job: Job, continue_: Continue, encode: Encode) -> dict[str, Any]:
    continue_(PROMPTS[0], 4)
    texts, seconds = timed(job.device, lambda: [continue_(prompt, NEW_TOKENS) for prompt in PROMPTS])
    counts = [len(encode(text)) for text in texts]
    return measurement(sum(counts), sum(operations.language_model(_SHAPE, n) for n in counts), seconds, outputs=texts)


def _transformers(job: Job, attention: str | None = None, precision: str = "fp32") -> tuple[Continue, Encode]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation=attention, dtype=DTYPES[precision])
    model.to(job.device)

    def continue_(prompt: str, count: int) -> str:
        inputs = tokenizer(prompt, return_tensors="pt").to(job.device)
        ids = model.generate(**inputs, max_new_tokens=count, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        return tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    return continue_, tokenizer.encode


def prepare(job: Job) -> dict[str, Any]:
    def seconds(attention: str, precision: str) -> float:
        continue_, _ = _transformers(job, attention, precision)
        continue_(PROMPTS[0], 2)
        return timed(job.device, lambda: continue_(PROMPTS[0], NEW_TOKENS // 2))[1]

    keep_some_freed_memory()  # As in the timed rounds.
    # One token at a time is bound by reading the weights, so bf16 may win even without instructions for it.
    return survey(job.device, seconds, list(DTYPES), "fp32")


def best(job: Job) -> dict[str, Any]:
    keep_some_freed_memory()  # As Triptych does.
    return generate(job, *_transformers(job, **job.best))


def documented(job: Job) -> dict[str, Any]:
    return generate(job, *_transformers(job))
