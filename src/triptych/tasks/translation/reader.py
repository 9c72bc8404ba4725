"""Sentence pairs, from aligned files or a table."""

import html
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from triptych.data.files.archives import is_archive, plain_name
from triptych.data.files.kinds import is_table, refuse_unsupported, suffix_of
from triptych.data.files.layout import data_entries, require_shards
from triptych.data.files.table import HeaderHint, Table, plain
from triptych.data.files.text import fitting_bleu_tokenizer, one_line, read_lines
from triptych.data.reader import Example, Reader
from triptych.data.sources import Part, Source, fetched, locate
from triptych.errors import InputError, listing, require
from triptych.tasks.translation import markup
from triptych.tasks.translation.config import TranslationOptions
from triptych.tasks.translation.languages import CODES, choose_sides, code, group_references

MULTI30K = "github:multi30k-tokenised"
_ADDRESS = "https://raw.githubusercontent.com/multi30k/dataset/master/data/task1/tok"
_NAMES = {"train": "train", "validation": "val", "test": "test_2016_flickr"}

_ELEMENT = re.compile(r"<[/?!]?([a-z]\w*)(?:\s[^<>]*)?/?>(?:(.*)</\1>)?", re.IGNORECASE)
_LANGUAGE_TAG = re.compile(r"(?!id|no|nr)[a-z]{2}(-[a-z]{2,4})*", re.IGNORECASE)
_CORPUS_TAGS = {"xml", "mteval", "srcset", "refset", "doc", "url", "talkid", "seg", "chapter", "speaker", "keywords"}
"""IWSLT, WMT and Europarl put these between sentences. Other tags may be the text of a translated web page."""


def multi30k_source() -> Source:
    """Opens multi30k as its makers lower-cased and tokenised it, which is what published BLEU scores use."""
    return Source({split: [_fetched(split, side) for side in ("en", "de")] for split in _NAMES})


def _fetched(split: str, side: str) -> Path:
    return fetched(f"multi30k-tokenised/{split}.{side}", f"{_ADDRESS}/{_NAMES[split]}.lc.norm.tok.{side}", "Multi30k")


class TranslationReader(Reader[TranslationOptions]):
    files_read = "A table is read or, without one, the source's and the target's files."

    def __init__(self, options: TranslationOptions) -> None:
        super().__init__(options)
        self.source_lang, self.target_lang = options.source_lang, options.target_lang

    @cached_property
    def source(self) -> Source:
        """Locates the data. The path may also name one side of a corpus, `data/train.en`, or its stem, `data/train`."""
        if self.options.path == MULTI30K:
            return multi30k_source()
        path = Path(self.options.path).expanduser()
        if path.parent.is_dir() and not (path.is_dir() or _has_both_sides(path) or is_archive(path)):
            stem = _stem_and_side(path)[0] if path.exists() else path.name
            sides = [file for file in data_entries(path.parent) if _stem_and_side(file)[0] == stem and file.is_file()]
            if len(sides) >= 2 and (stem or all(plain(_stem_and_side(file)[1]) in CODES for file in sides)):
                return Source({"train": sides})
        return locate(self.options, self.reading)

    def _lookahead(self) -> Self:
        reader = super()._lookahead()
        reader.source_lang, reader.target_lang = self.source_lang, self.target_lang
        return reader

    def examples(self, split: str) -> Iterator[Example]:
        for pair in self._pairs(split):
            sides = [pair.input, pair.target, *pair.other_references]
            if any(isinstance(side, dict | list | bytes) for side in sides):
                self.report.bad(pair.place, "a side is not a string")
                continue
            source, target, *others = map(one_line, sides)
            if source and target:
                if _ELEMENT.fullmatch(source) and _ELEMENT.fullmatch(target):
                    self.report.found("pairs that look like markup")
                yield Example(pair.place, source, target, pair.group, list(filter(None, others)))
            elif source or target:
                self.report.bad(pair.place, f"its {'target' if source else 'source'} is empty")

    def _pairs(self, split: str) -> Iterator[Example]:
        parts = self.source.parts[split]
        tables = [part for part in parts if isinstance(part, Table)]
        paths = [part for part in parts if isinstance(part, Path)]
        files = [file for path in paths for file in (data_entries(path) if path.is_dir() else [path]) if file.is_file()]
        # Tatoeba ships its table beside an _about.txt.
        files = [file for file in files if not file.name.startswith("_")]
        require(files or tables, f"{self.options.path} holds neither two aligned files nor a table of sentence pairs.")
        if len(files) > 1 and not any(map(_has_both_sides, files)):
            yield from self._from_aligned_files(files, split)
            return
        if files:
            files = list(filter(_has_both_sides, files)) or files
            refuse_unsupported(files)
            require_shards(files)
            require(
                _has_both_sides(files[0]) or suffix_of(files[0]) == ".txt",
                f"{files[0]} has no other side beside it: a corpus is two files such as train.en and train.de.",
            )
        for part in tables or files:
            yield from self._from_table(self._open(part, self._header_hint(), split), split)

    def _open(self, part: Part, hint: HeaderHint, split: str = "train") -> Table:
        if isinstance(part, Path) and markup.holds_pairs(part):
            return markup.open_pairs(self._use(part), (self.source_lang, self.target_lang), self.reading.is_former)
        return super()._open(part, hint, split)

    def _header_hint(self) -> HeaderHint:
        chosen = [self.options.source_lang, self.options.target_lang, self.options.group_column]
        names = [*CODES, *(f"{name}{number}" for name in [*CODES, "ref"] for number in range(3))]
        return HeaderHint(frozenset([*names, *(plain(name) for name in chosen if name)]), self.options.header)

    def _from_table(self, table: Table, split: str) -> Iterator[Example]:
        require(len(table.columns) >= 2 or _nested(table), f"{table.name} has one column, and sentence pairs need two.")
        if nested := _nested(table):
            source, *targets = self._sides(list(nested[1]), table.name, ordered=False)
            roles = {"translation": [nested[0]]}
        else:
            source, *targets = self._columns(table)
            roles = {"source": [source], "target": targets}
        has_sentence_lists = False
        for row, group in self._rows(table, split, **roles):
            record = row.cells.get(nested[0]) if nested else row.cells
            record = record if isinstance(record, dict) else {}
            if nested and not (record.get(source) or record.get(targets[0])):
                self.report.bad(row.place, f"it has neither {source!r} nor {targets[0]!r}")
            cells: list[Any] = [record.get(name) for name in targets]
            if isinstance(cells[0], list) and cells[0] and not has_sentence_lists:
                # Lists of single words are tokenised sentences, and not references.
                has_sentence_lists = "ref" in plain(targets[0]) or any(" " in str(t).strip() for t in cells[0])
            target, *others = cells[0] if has_sentence_lists and isinstance(cells[0], list) and cells[0] else cells[:1]
            others += cells[1:]
            yield Example(row.place, record.get(source), target, group, others)

    def _columns(self, table: Table) -> tuple[str, ...]:
        if table.has_header:
            require(
                self.options.source_column is None and self.options.target_column is None,
                f"{table.name} has a header: choose its sides by name, with --data.source_lang and --data.target_lang.",
            )
            names = [name for name in table.columns if plain(name) != plain(self.options.group_column or "")]
            return self._sides(names, table.name, ordered=True)
        sides = self._unnamed_columns(table)
        self._require_matching_script(table, sides)
        self.reading.settle("source", sides[0])
        return sides

    def _require_matching_script(self, table: Table, sides: tuple[str, str]) -> None:
        """Languages cannot pick unnamed columns, but Chinese or Japanese on the wrong side is plain to see."""
        rows = list(itertools.islice(table.rows(), 20))
        found = [fitting_bleu_tokenizer(one_line(row.cells.get(side)) for row in rows) != "13a" for side in sides]
        stated = [code(language or "") in ("ja", "zh") for language in (self.source_lang, self.target_lang)]
        require(
            sum(stated) != 1 or found != stated[::-1],
            f"{table.name} has no header, and its languages are the other way round: "
            f"set --data.source_column {table.columns.index(sides[1]) + 1}.",
        )

    def _unnamed_columns(self, table: Table) -> tuple[str, str]:
        rows = [
            list(map(one_line, row.cells.values())) for row in itertools.islice(table.rows(), 20) if not row.is_blank
        ]
        # Tatoeba's pairs each follow their id.
        texts = [
            i
            for i, cells in enumerate(zip(*rows, strict=True))
            if len(rows[0]) == 2 or not all(map(str.isdigit, cells[-3:]))
        ]
        chosen = [number - 1 for number in (self.options.source_column, self.options.target_column) if number]
        how = "--data.source_column and --data.target_column"
        if max(chosen, default=0) >= len(table.columns):
            raise InputError(f"{table.name} has only {len(table.columns)} columns: see {how}.")
        rest = [column for column in texts if column not in chosen]
        require(
            len(chosen) == 2 or 2 <= len(texts) <= 3,
            f"{table.name} does not look like sentence pairs: it starts with {listing(rows[0], 6)}. Add a header that "
            f"names the languages, or number the columns with {how}.",
        )
        source, target = (n - 1 if n else rest.pop(0) for n in (self.options.source_column, self.options.target_column))
        require(source != target, f"{how} are the same.")
        unread = [rows[0][column] for column in texts if column not in (source, target)]
        if not chosen and unread and not unread[0].startswith("CC"):  # Tatoeba's third column is a licence.
            self.reading.unsettled(f"{table.name} starts with {listing(rows[0], 6)}: choose its sides with {how}.")
        if self.options.header is None and _starts_with_names([(row[source], row[target]) for row in rows]):
            self.reading.unsettled(
                f"{table.name}: its first row ({listing(rows[0], 6)}) may be a header. Set --data.header true or false."
            )
        return table.columns[source], table.columns[target]

    def _sides(self, names: list[str], place: str, *, ordered: bool) -> tuple[str, ...]:
        """Chooses the source, the target and any further references. The first split settles the direction."""
        chosen = self.source_lang, self.target_lang
        groups = group_references(names, chosen)
        source, target = choose_sides(list(groups), *chosen, place, ordered=ordered)
        tags = [name for name in groups if _LANGUAGE_TAG.fullmatch(name)]
        if len(tags) > 2 and None in chosen:
            self.reading.unsettled(
                f"{place} has the sides {listing(tags)}: choose with --data.source_lang and --data.target_lang."
            )
        require(source in names, f"{place} has the sources {listing(groups[source])}: choose with --data.source_lang.")
        self.source_lang, self.target_lang = self.source_lang or source, self.target_lang or target
        return source, *groups[target]

    def _from_aligned_files(self, files: list[Path], split: str) -> Iterator[Example]:
        if split == "train":
            self._require_no_groups()
        corpora: dict[str, dict[str, Path]] = defaultdict(dict)
        for file in files:
            stem, side = _stem_and_side(file)
            corpora[stem][side] = file
        if any(stem.startswith("train.tags") for stem in corpora):  # IWSLT adds the target's side alone, as train.en.
            corpora = {stem: sides for stem, sides in corpora.items() if stem != "train"}
        sources = [_stem_and_side(file)[1] for file in files if "-src." in file.name]
        if len(set(sources)) == 1 and not (self.source_lang or self.target_lang):
            self.source_lang = sources[0]
        self.report.found("aligned files")
        require_shards([file.with_name(stem or "corpus") for stem, sides in corpora.items() for file in sides.values()])
        for sides in corpora.values():
            names = listing(file.name for file in sides.values())
            require(len(sides) >= 2, f"{names} in {files[0].parent} has no other side beside it.")
            chosen = self._sides(list(sides), f"The corpus {names}", ordered=False)
            yield from self._aligned([self._use(sides[side]) for side in chosen])

    def _aligned(self, files: list[Path]) -> Iterator[Example]:
        def lines(path: Path) -> Iterator[str]:
            if suffix_of(path) in markup.SUFFIXES:
                return markup.segments(path, self.options.encoding, self.report.warn)
            return read_lines(path, self.reading)

        # Lines are counted first: one missing line shifts all later pairs, and that is the error to name.
        counts = [max((n for n, line in enumerate(lines(path), 1) if line.strip()), default=0) for path in files]
        for file, count in zip(files, counts, strict=True):
            require(
                count == counts[0],
                f"{files[0]} has {counts[0]:,} lines and {file} has {count:,}: the sides are not aligned, "
                f"and line {min(counts[0], count) + 1} has no partner.",
            )
        is_tagged = False
        for number, sides in enumerate(itertools.zip_longest(*map(lines, files), fillvalue=""), 1):
            elements = [found for side in sides if (found := _ELEMENT.fullmatch(side.strip()))]
            if len(elements) == len(sides):
                is_tagged |= (tag := elements[0][1].lower()) in _CORPUS_TAGS
                if tag == "seg":
                    sides = tuple(html.unescape(element[2] or "") for element in elements)
                elif is_tagged:
                    self.report.found("lines of markup left out")
                    continue
            yield Example(f"{files[0]} and {files[1].name}, line {number}", sides[0], sides[1], "", sides[2:])


def _starts_with_names(pairs: list[tuple[str, str]]) -> bool:
    """Tells whether the first pair is a header: it names sides, as `English text` does, or is short above sentences."""
    words = [re.findall(r"[^\W_]+", side.lower()) for side in pairs[0]]
    if any(len(own) > 3 for own in words) or any(side.endswith(tuple(".!?。")) for side in pairs[0]):
        return False
    are_sides = all(any(word in CODES and len(word) > 2 for word in own) for own in words)
    return are_sides or (len(pairs) > 5 and all(max(side.count(" ") for side in pair) > 2 for pair in pairs[1:]))


def _has_both_sides(file: Path) -> bool:
    return is_table(file) or markup.holds_pairs(file)


def _stem_and_side(file: Path) -> tuple[str, str]:
    """Splits `train.en`, `train.en.txt` or `train_en.txt` into ("train", "en"), and `en.txt` into ("", "en")."""
    name = re.sub(r"\.txt$", "", plain_name(file), flags=re.IGNORECASE)
    if suffix_of(file) in markup.SUFFIXES and "." in Path(name).stem:  # As in newstest2014-deen-src.en.sgm.
        name = re.sub(r"-(src|ref)(?=\.)", "", Path(name).stem)
    # A further reference: `test.de.1` and `test.de.ref1` are read as `test.de1` is.
    numbered = re.fullmatch(r"(.*?)[._]([^\W\d_]+)((?:[._-]?ref|\.)\d+)", name)
    if numbered and plain(numbered[2]) in CODES:
        return numbered[1], (numbered[2] + numbered[3]).lower()
    stem, dot, side = name.rpartition(".")
    if not dot and code(tail := name.replace("-", "_").rpartition("_")[2]) in CODES:
        return name.removesuffix(tail).rstrip("_-"), tail.lower()
    return stem, side.lower()


def _nested(table: Table) -> tuple[str, dict[str, Any]] | None:
    """Returns the hub's `translation` column and its first record, if the table has one."""
    first = next((row.cells for row in table.rows() if row.cells), {})
    return next(((k, v) for k, v in first.items() if plain(k) == "translation" and isinstance(v, dict)), None)
