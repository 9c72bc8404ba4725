"""These rules say when an option of reading or splitting has no effect on the data at hand."""

import re

from triptych.data.files.kinds import BINARY_TABLES, JSON_TABLES, WORKBOOKS, suffix_of
from triptych.data.options import USUAL_FRACTION
from triptych.training.unused_rules import Facts, Rule

_WITH_NAMED_COLUMNS = (BINARY_TABLES | JSON_TABLES) - WORKBOOKS


def _suffixes(facts: Facts) -> set[str]:
    return {suffix_of(file) for file in facts.data.reader().source.files()}


def _is_local(facts: Facts) -> bool:
    return not facts.data.reader().source.versions or ":" in facts["data.path"][2:]


def _has_no_text_files(facts: Facts) -> bool:
    holds_text = hasattr(facts.data.description, "vocabulary_size") or facts.summary["columns"]
    return not (holds_text and _suffixes(facts) - BINARY_TABLES)


def _is_capped(split: str, facts: Facts) -> bool:
    rows = sum(facts.summary["splits"][name] for name in ("train", *facts.carved))
    return facts[f"data.{split}_fraction"] * rows > facts["data.max_held_out"]


def _validates_anyway(facts: Facts) -> bool:
    is_asked_for = facts["data.validation_fraction"] != USUAL_FRACTION
    return facts.data.has_validation and ("validation" not in facts.carved or is_asked_for)


def _draws_nothing(facts: Facts) -> bool:
    return not (facts.data.is_generated or facts.carved or facts["data.max_train"] or facts["data.max_test"])


DATA_RULES = (
    Rule(r"data\.(subset|test_split)", _is_local, "it is for hub data sets"),
    Rule(r"data\.sheet", lambda f: not _suffixes(f) & WORKBOOKS, "the data is not a workbook"),
    Rule(r"data\.quoting", lambda f: not re.search("[CT]SV", str(f.summary["layout"])), "the data is no CSV or TSV"),
    Rule(r"data\.decimal", lambda f: "target" not in f.summary, "the label is no number to predict"),
    Rule(r"data\.encoding", _has_no_text_files, "the data has no text files"),
    Rule(r"data\.(header|(?!group)\w+_column)", lambda f: not f.summary["columns"], "the data is not a table"),
    Rule(r"data\.header", lambda f: _suffixes(f) <= _WITH_NAMED_COLUMNS, "this format always names its columns"),
    Rule(r"data\.min_validation", _validates_anyway, "the data has a validation split, or its fraction is set"),
    Rule(r"data\.validation_fraction", lambda f: "validation" not in f.carved, "the data has a validation split"),
    Rule(r"data\.test_fraction", lambda f: "test" not in f.carved, "the data has a test split"),
    Rule(r"data\.validation_fraction", lambda f: _is_capped("validation", f), "data.max_held_out allows fewer"),
    Rule(r"data\.test_fraction", lambda f: _is_capped("test", f), "data.max_held_out allows fewer"),
    Rule(r"data\.max_test", lambda f: "test" in f.carved, "the test split is carved, so data.max_held_out limits it"),
    Rule(r"data\.(max_held_out|group_column)", lambda f: not f.carved, "the data has all three splits"),
    Rule(r"data\.split_seed", _draws_nothing, "the data has all three splits"),
)
