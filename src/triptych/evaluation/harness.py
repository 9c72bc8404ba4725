"""Runs lm-evaluation-harness (Gao et al., 2023) on a language model. Importing this needs the extra `harness`."""

import itertools
import json
import sys
import textwrap
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, handle_non_serializable, make_disjoint_window

from triptych.errors import InputError, require
from triptych.nn.sampling import SamplingConfig

_REPORTED = ("results", "groups", "n-samples", "n-shot", "versions", "higher_is_better")


class HarnessModel(TemplateLM):
    """Answers the harness's requests as its own class for transformers does. It takes what `triptych.load` gives."""

    def __init__(self, predictor: Any, batch_size: int | None = None) -> None:
        super().__init__()
        self.predictor, self.batch_size = predictor, batch_size or predictor.batch_size
        self.max_length: int = predictor.description.max_length

    @property
    def eot_token_id(self) -> int:
        return self.predictor.description.control.end

    @property
    def prefix_token_id(self) -> int:
        return self.predictor.description.first_token

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        opening = [] if add_special_tokens is False else self.predictor.description.opening
        return opening + self.predictor.tokenizer.encode([string])[0]

    def _loglikelihood_tokens(self, requests: list[tuple[Any, list[int], list[int]]], **_: Any) -> list[Any]:
        # A context of white space alone has moved into its continuation.
        pairs = [(context or [self.prefix_token_id], continuation) for _, context, continuation in requests]
        return list(map(tuple, self.predictor.score_continuations(pairs, self.batch_size)))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        texts = (self.tok_encode(request.args[0]) for request in requests)
        windows = [list(get_rolling_token_windows(text, self.prefix_token_id, self.max_length, 1)) for text in texts]
        pairs = list(map(make_disjoint_window, itertools.chain.from_iterable(windows)))
        found = iter(self.predictor.score_continuations(pairs, self.batch_size))
        return [sum(next(found).log_probability for _ in own) for own in windows]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        by_settings: dict[str, dict[int, str]] = {}
        for number, (prompt, settings) in enumerate(request.args for request in requests):
            by_settings.setdefault(json.dumps(settings, sort_keys=True), {})[number] = prompt
        texts: dict[int, str] = {}
        for settings, prompts in by_settings.items():
            texts |= self._continued(prompts, dict(normalize_gen_kwargs(json.loads(settings))))
        return [texts[number] for number in range(len(requests))]

    def _continued(self, prompts: dict[int, str], settings: dict[str, Any]) -> dict[int, str]:
        until, count = list(filter(None, settings.pop("until"))), settings.pop("max_gen_toks")
        drawing = {name: settings.pop(name, None) for name in ("temperature", "top_k", "top_p")}
        drawing = drawing | {"seed": 0} if settings.pop("do_sample") and drawing["temperature"] != 0 else {}
        settings = {name: value for name, value in settings.items() if (name, value) != ("num_beams", 1)}
        require(not settings, f"The task generates with {min(settings, default='')}, which Triptych does not take.")
        config = SamplingConfig(max_new_tokens=count, max_context=self.max_length, **drawing)
        # The prompt makes room for the answer. If the model is too short for that, its context moves on as it writes.
        room = self.max_length - count if count < self.max_length else self.max_length
        encoded = {number: self.tok_encode(text)[-room:] or [self.prefix_token_id] for number, text in prompts.items()}

        def text_of(tokens: list[int]) -> str:
            return self.predictor.tokenizer.decode([self.predictor.description.control.shown(tokens)])[0]

        def is_done(tokens: list[int]) -> bool:
            return any(map(text_of(tokens).__contains__, until))

        found = self.predictor.generate(encoded, config, self.batch_size, is_done)
        return {number: postprocess_generated_text(text_of(own.tokens), until, None) for number, own in found.items()}


class _Tasks(TaskManager):
    def load(self, task_list: Any) -> Any:
        try:
            return super().load(task_list)
        except Exception as error:  # A task's YAML, its code and its download each fail in their own way.
            cause = textwrap.shorten(f"{type(error).__name__}: {error}", 250, placeholder="…")
            raise InputError(f"The harness cannot load {', '.join(task_list)}. {cause}") from error


def run_harness(
    model: HarnessModel, tasks: Sequence[str], include_path: Path | None, limit: float | None, num_fewshot: int | None
) -> dict[str, Any]:
    """Returns the harness's results under its own keys. A name in `tasks` may hold wildcards."""
    manager = _Tasks(include_path=include_path)
    for name in tasks:
        require(manager.match_tasks([name]), f"The harness has no task {name}. For one of yours, add --include_path.")
    with redirect_stdout(sys.stderr):  # It prints its progress.
        found: Any = lm_eval.simple_evaluate(
            model,
            tasks=list(manager.match_tasks(list(tasks))),
            task_manager=manager,
            limit=limit,
            num_fewshot=num_fewshot,
            log_samples=False,
        )
    report = {key: found[key] for key in _REPORTED if key in found}
    report |= {"harness": lm_eval.__version__, "max_length": model.max_length}
    return json.loads(json.dumps(report, default=handle_non_serializable))
