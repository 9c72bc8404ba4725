import heapq
import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from triptych.data.files.columns import TEXT, obvious_columns
from triptych.data.files.kinds import is_table, suffix_of
from triptych.data.files.table import HeaderHint, Table
from triptych.data.files.text import one_line
from triptych.data.tokenizer import Tokenizer
from triptych.errors import InputError, listing, require
from triptych.models.answers import Answers
from triptych.models.inputs import InputReader
from triptych.models.predictor import Card, Predictor, ranked_cells, ranked_columns
from triptych.models.subjects import Label, Labels, Subject, Wording, encode_spans
from triptych.nn.beam import Hypothesis, SearchConfig, beam_search
from triptych.nn.token_loss import sequence_losses
from triptych.nn.tokens import OWN_CONTROL, Tokens, pad
from triptych.tasks.translation import markup
from triptych.tasks.translation.codes import require_known_code, source_text, split_code
from triptych.tasks.translation.config import TranslatorConfig
from triptych.tasks.translation.languages import CODES, code, sentences, with_prefix
from triptych.tasks.translation.model import TranslationDescription, Translator, TranslatorStepper

logger = logging.getLogger(__name__)

BATCH_SIZE = 128
"""It is larger than for other tasks: a step reads one token of each sentence, and finished ones leave."""
MAX_SENTENCES = 1000
"""One input is cut to this many sentences."""


class SourceInputs(InputReader):
    """A table's source is found by its language, or by its place in training if it has no header."""

    takes_whole_files, allows_any_suffix = False, True

    def is_table(self, file: Path) -> bool:
        return markup.holds_pairs(file) or is_table(file)

    def is_input_file(self, file: Path) -> bool:
        return super().is_input_file(file) and not self.is_table(file)

    def open_table(self, path: Path, section: str | None) -> Table:
        return markup.open_pairs(path) if markup.holds_pairs(path) else super().open_table(path, section)

    def lines_of(self, file: Path) -> Iterator[str]:
        is_marked_up = suffix_of(file) in markup.SUFFIXES
        return markup.segments(file, self.encoding, self.warn) if is_marked_up else super().lines_of(file)

    def from_cells(self, table: Table, place: str, cells: list[Any]) -> str:
        if isinstance(cells[0], dict):  # The hub's `translation` column holds a dict by language.
            source = self.description.source_lang
            require(source in cells[0], f"{place} has no side {source!r}, only {listing(cells[0])}.")
            cells = [cells[0][source]]
        return super().from_cells(table, place, cells)

    def header_hint(self) -> HeaderHint:
        hint = super().header_hint()
        return hint if self.column else HeaderHint(hint.names | set(CODES), present=None, enough=1)

    def obvious_column(self, table: Table) -> str:
        sides = {code(name) for name in [*self.description.input_columns, "source"]}
        named = [name for name in table.columns if code(name) in sides]
        if found := named or obvious_columns(table, [*TEXT, ["translation"]]):
            return found[0]
        require(not table.has_header, f"{table.name} has the columns {listing(table.columns)}: choose with --column.")
        trained = self.reading.settled.get("source")
        column = trained if trained in table.columns else table.columns[0]
        self.reading.note(f"no header, and the source in {column} (see --column)")
        return column


class TranslationPredictor(Predictor[TranslatorConfig, TranslationDescription, Translator]):
    """Takes sentences or paragraphs."""

    config_type = TranslatorConfig
    description_type = TranslationDescription
    reader_type = SourceInputs
    network_type = Translator
    options = ("n_best", "prefix", "whole_lines", *(option.name for option in fields(SearchConfig)))
    columns = ("translation", "score")
    batch_size = BATCH_SIZE
    engines: ClassVar[Mapping[str, str]] = {"ctranslate2": "triptych.tasks.translation.engine.EngineTranslator"}
    tokenizer: Tokenizer
    _has_warned_of_unknown = _has_warned_of_code = False
    card = Card("translation", "A translator", '"A sentence to translate."')

    def encode(self, inputs: list[Any], first: int = 1, prefix: str | None = None) -> list[list[int]]:
        """Encodes each input as one source, without splitting it into sentences."""
        return self._sources(list(enumerate(_lines(inputs), first)), prefix)

    def _sources(self, numbered: list[tuple[int, str]], prefix: str | None) -> list[list[int]]:
        prefix, kept = self.description.prefix if prefix is None else prefix, self.description.room
        texts = [source_text(prefix, line) for _, line in numbered]
        for (number, _), text in zip(numbered, texts, strict=True):
            self._check_code(text, number)
        starts = list(map(self._needed_text, texts))
        sources = self.tokenizer.encode(starts)
        for (number, _), text, start, source in zip(numbered, texts, starts, sources, strict=True):
            if self.warns and len(source) > kept:
                size = f"{len(source):,} tokens" if start == text else f"{len(text):,} characters"
                logger.warning(f"Input {number} has {size} and is cut to the model's {kept} tokens: split it up.")
        return sources

    def _check_code(self, source: str, number: int) -> None:
        own, known = split_code(source)[0], self.tokenizer.language_codes or []
        if own != split_code(self.description.prefix.strip())[0]:  # Training has taught it the prefix's code.
            require_known_code(self.tokenizer, source, f"Input {number}")
        if source and not own and known[1:] and self.warns and not self._has_warned_of_code:
            self._has_warned_of_code = True
            logger.warning(f"This model writes several languages: name one with --prefix, such as '{known[0]}'.")

    def _needed_text(self, text: str) -> str:
        """Cuts off the part of a source that the model will not read, so that it need not be tokenised."""
        side = "tail" if self.description.template.keeps_end else "head"
        return self.tokenizer.shorten(text, **{side: self.description.room})

    def check_options(self, options: dict[str, Any], *, shows_scores: bool = True) -> None:
        if (prefix := options.get("prefix")) and prefix.strip() != self.description.prefix.strip():
            require_known_code(self.tokenizer, prefix.strip(), "--prefix")
        is_greedy = options.get("beam_size", self.config.search.beam_size) == 1
        require(
            "length_penalty" not in options or not is_greedy or shows_scores or options.get("n_best"),
            "--length_penalty changes no translation of greedy search: leave it out, or raise --beam_size.",
        )
        longest = self.description.max_length
        require(
            (options.get("max_length") or 0) <= longest,
            f"max_length is {options.get('max_length')}, and this model writes at most {longest} tokens: lower it.",
        )

    def search(
        self, sources: Sequence[Tokens], config: SearchConfig, batch_size: int = BATCH_SIZE
    ) -> list[list[tuple[str, float]]]:
        """Gives each source's translations with their scores, best first."""
        return self._texts(self.hypotheses(sources, config, batch_size))

    def _texts(self, found: list[list[Hypothesis]]) -> list[list[tuple[str, float]]]:
        lacks_a_character = any(self.tokenizer.unknown in beam[0].tokens for beam in found)
        if lacks_a_character and self.warns and not self._has_warned_of_unknown:
            self._has_warned_of_unknown = True
            logger.warning("A translation lacks a character that this model has no token for, as T5 has none for Ä.")
        return [[(self._text(h.tokens), h.score) for h in beam] for beam in found]

    def _text(self, tokens: Tokens) -> str:
        return one_line(self.tokenizer.decode([self.description.control.shown(tokens)])[0])

    def hypotheses(
        self, sources: Sequence[Tokens], config: SearchConfig, batch_size: int = BATCH_SIZE
    ) -> list[list[Hypothesis]]:
        def run(batch: list[Tokens]) -> list[list[Hypothesis]]:
            return self.search_batch(batch, [self._limit(source, config) for source in batch], config)

        return self.in_batches([self._truncated(source) for source in sources], batch_size, run)

    def _limit(self, source: Tokens, config: SearchConfig) -> int:
        """Gives the most tokens in the source's translation, with the end token."""
        ratio, extra = self.description.length_limit
        return min(self.description.max_length, config.max_length or int(ratio * len(self._truncated(source))) + extra)

    @torch.inference_mode()
    def search_batch(
        self, sources: Sequence[Tokens], limits: list[int], config: SearchConfig
    ) -> list[list[Hypothesis]]:
        control, rules = self.description.control, self.description.generation
        stepper = TranslatorStepper(self.network, self.description.batch(sources).to(self.device), rules)
        return beam_search(stepper, limits, config, self.device, control, force_end=rules.force_end)

    def losses(
        self, sources: Sequence[Tokens], targets: Sequence[Tokens], batch_size: int = BATCH_SIZE
    ) -> list[tuple[float, int]]:
        """Gives each target's negative log-likelihood, and the number of tokens that it sums over."""
        cut = (target[: self.description.max_length - 1] for target in targets)
        pairs = list(zip(map(self._truncated, sources), cut, strict=True))
        return self.in_batches(pairs, batch_size, lambda batch: self.batch_losses(*zip(*batch, strict=True)))

    def batch_losses(self, sources: Sequence[Tokens], targets: Sequence[Tokens]) -> list[tuple[float, int]]:
        control = self.description.control
        source = self.description.batch(sources).to(self.device)
        target = pad(targets, control, start=True, end=True).to(self.device)
        fed, expected = target[:, :-1], target[:, 1:]
        losses = self.network(source, fed, partial(sequence_losses, targets=expected, ignored=control.pad))
        return list(zip(losses.tolist(), (expected != control.pad).sum(1).tolist(), strict=True))

    def _truncated(self, source: Tokens) -> Tokens:
        return self.description.template.cut(source, self.description.room)

    def predict_chunk(
        self,
        inputs: list[Any],
        first: int,
        batch_size: int,
        *,
        n_best: int | None = None,
        prefix: str | None = None,
        whole_lines: bool = False,
        **search: Any,
    ) -> list[dict[str, Any]]:
        config = replace(self.config.search, **search)
        if n_best is not None and not 1 <= n_best <= config.beam_size:
            raise InputError(f"n_best must be from 1 to the beam size ({config.beam_size}), not {n_best}.")
        # A model trained on sentences drops parts of a paragraph. T5's other tasks, such as summaries, need it whole.
        instruction = self.description.prefix if prefix is None else prefix
        by_sentence = self.description.by_sentence or self.description.control == OWN_CONTROL
        splits = not whole_lines and (by_sentence or "translat" in instruction.lower())
        numbered = [
            (number, part)
            for number, line in enumerate(_lines(inputs), first)
            for part in (self._sentences(line, number) if splits else [line])
        ]
        sources = self._sources(numbered, prefix)
        filled = [(number, source) for (number, _), source in zip(numbered, sources, strict=True) if source]
        found = self.hypotheses([source for _, source in filled], config, batch_size)
        beams: list[list[list[tuple[str, float]]]] = [[] for _ in inputs]
        truncated = set()
        for (number, source), hypotheses, texts in zip(filled, found, self._texts(found), strict=True):
            beams[number - first].append(texts)
            if len(hypotheses[0].tokens) + self.description.generation.force_end >= self._limit(source, config):
                truncated.add(number)
        if truncated and self.warns:
            logger.warning(
                f"The translation of input {listing(sorted(truncated))} reached the limit on its length, and is cut "
                f"off. --max_length raises that to at most {self.description.max_length:,} tokens."
            )
        results = []
        for number, parts in enumerate(beams, first):
            ranked = [{"translation": text, "score": score} for text, score in _best_joined(parts, n_best or 1)]
            best = ranked[0] if ranked else {"translation": "", "score": None}
            mark = {"truncated": True} if number in truncated else {}
            results.append(best | mark | ({"n_best": ranked} if n_best else {}))
        return results

    def result_columns(self, options: dict[str, Any]) -> list[str]:
        return [*self.columns, "truncated", *ranked_columns(self.columns, options.get("n_best", 1))]

    def result_cells(self, result: dict[str, Any]) -> list[Any]:
        translation, score, *others = ranked_cells(result.get("n_best") or [result])
        return [translation, score, result.get("truncated"), *others]

    def result_line(self, given: str, cells: list[Any], options: dict[str, Any]) -> list[Any]:
        translation, score, _, *others = cells
        return [translation, score, *others] if options.get("n_best") else [translation]

    def subject(self, item: Any, target: str | None = None, prefix: str | None = None) -> Subject:
        """A `target` is followed in place of the model's own translation."""
        data, tokenizer, room = self.description, self.tokenizer, self.description.max_length - 1
        template = data.template
        source, line = self._truncated(self.encode([item], prefix=prefix)[0]), one_line(item)
        whole = source_text(data.prefix if prefix is None else prefix, line)
        text = self._needed_text(whole)
        every_span = encode_spans(tokenizer, text)[1]
        spans = template.cut(every_span, data.room)
        if target is None:
            written = self.hypotheses([source], self.config.search)[0][0].tokens[:room]
            output = Labels.from_ids(tokenizer, written)
        else:
            written, places = tokenizer.for_targets.encode_with_spans(one_line(target))
            written = written[:room]
            output = Labels.from_spans(
                one_line(target), places[:room], [token == tokenizer.unknown for token in written]
            )
        labels = Labels.from_spans(text, spans, [token == tokenizer.unknown for token in source]).items
        # A task's prefix is no part of the sentence, though it draws much of the attention.
        lost = len(whole) - len(text) if template.keeps_end else 0
        in_prefix = sum(lost + end < len(whole) - len(line) for _, end in spans)
        read = Labels([label._replace(is_control=n < in_prefix) for n, label in enumerate(labels)])
        read = Labels.control(*["<s>"] * len(template.before)) + read + Labels.control(*["</s>"] * len(template.after))
        fed = Labels.control("<s>") + output
        # A cross-attention row is named for the token that it writes, which is what lines up with the source.
        axes = {"cross": (output + Labels.control("</s>"), read), "encoder": (read, read), "decoder": (fed, fed)}
        inputs = data.batch([source]), pad([written], data.control, start=True)
        side = "last" if template.keeps_end else "first"
        cut = f"The input is cut: the model reads its {side} {data.room:,} tokens." * (len(every_span) > data.room)
        # Decoding drops unknown tokens.
        translation = one_line(output.running_text) if tokenizer.unknown in written else self._text(written)
        return Subject(inputs, axes, lambda: translation, wording=Wording("Translation"), cut=cut)

    def questions(self, items: Sequence[Any], **options: Any) -> list[Subject]:
        """The answer is the token after `target`, or else the first in which the items' translations differ."""
        subjects = [self.subject(item, **options) for item in items]
        fed = [subject.inputs[1][0].tolist() for subject in subjects]
        shared = next((n for n, tokens in enumerate(itertools.zip_longest(*fed)) if len(set(tokens)) > 1), len(fed[0]))
        if "target" not in options and shared == max(map(len, fed)):
            require(len(items) == 1, "The two translations are the same: give the start of one as --target.")
            shared = 1

        # Some words start with a space that is a token of its own, and a target that ends in a space has written it.
        mark = self.tokenizer.find("▁") if options.get("target", "").endswith(" ") else None
        start = fed[0][:shared] + ([] if mark is None else [mark])

        def shortened(subject: Subject) -> Subject:
            written = Labels([*subject.axes["decoder"][0].items[:shared], Label("", " ")][: len(start)])
            read = subject.axes["encoder"][0]
            axes = {"encoder": (read, read), "decoder": (written, written), "cross": (written, read)}
            return replace(subject, inputs=(subject.inputs[0], torch.tensor([start])), axes=axes)

        return list(map(shortened, subjects))

    @property
    def answers(self) -> Answers:
        return Answers.of_tokens(self.tokenizer.for_targets)

    def _sentences(self, line: str, number: int) -> list[str]:
        """Splits a line into sentences, each of which gets the language code that the line starts with."""
        language, text = split_code(line)
        found = list(itertools.islice(sentences(text, self.description.source_lang), MAX_SENTENCES + 1))
        if len(found) > MAX_SENTENCES:
            logger.warning(f"Input {number} is cut to its first {MAX_SENTENCES:,} sentences: split it up.")
        return [line] if language and len(found) < 2 else [with_prefix(language, own) for own in found[:MAX_SENTENCES]]


def _lines(inputs: list[Any]) -> list[str]:
    require(all(item is None or isinstance(item, str) for item in inputs), "A translator's inputs must be strings.")
    return [one_line(item or "") for item in inputs]


def _best_joined(beams: list[list[tuple[str, float]]], count: int) -> list[tuple[str, float]]:
    """Finds the best ways to take one translation of each sentence, by the mean of their scores."""
    best = beams[0][:count] if beams else []
    for beam in beams[1:]:
        pairs = heapq.nlargest(count, itertools.product(best, beam), key=lambda pair: pair[0][1] + pair[1][1])
        # Chinese and Japanese put no space after their full stop.
        best = [
            ((a + ("" if re.match("[。\uff01\uff1f]", a[-1:]) else " ") + b).strip(), so_far + score)
            for (a, so_far), (b, score) in pairs
        ]
    return [(text, total / len(beams)) for text, total in best]
