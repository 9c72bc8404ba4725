"""Which columns of a table hold the inputs, and which the labels."""

import re
from abc import abstractmethod
from functools import partial
from typing import NamedTuple, Self, TypeVar

from triptych.data.files import columns
from triptych.data.files.profiles import Profile, as_typed, had_header, is_unnamed, opened, profiles
from triptych.data.files.table import HeaderHint, Table, plain
from triptych.data.reader import Reader
from triptych.data.sources import Part
from triptych.errors import InputError, listing, require
from triptych.tasks.classification.classes import Classes
from triptych.tasks.classification.config import TableOptions
from triptych.tasks.classification.numbers import is_number

_OPTION = "--data.label_column"
_ID = re.compile("(^|[^a-z])id$|index")


Options = TypeVar("Options", bound=TableOptions)


class LabelledTable(NamedTuple):
    table: Table
    inputs: list[str]
    labels: list[str]
    """The labels are in one column, or in one for each class. A competition's test set has none."""


class LabelledTables(Reader[Options]):
    """Reads labelled tables, and expects every split to have the columns of the first training table."""

    input_role: str
    least_columns = 2
    without_labels = ""
    """An error adds this sentence when no column looks like a label."""

    def __init__(self, options: Options, known: Classes | None = None) -> None:
        """With `known`, as when scoring a trained model, no split may add a class."""
        super().__init__(options)
        self.known = known
        self._first: LabelledTable | None = None

    @property
    def is_closed(self) -> bool:
        return self.known is not None

    @property
    @abstractmethod
    def header_hint(self) -> HeaderHint: ...

    @abstractmethod
    def _input_columns(self, table: Table) -> list[str]: ...

    def _shaped(self, table: Table) -> Table:
        """Returns the table with each input in the form that `_input_columns` expects."""
        return table

    def _lookahead(self) -> Self:
        reader = super()._lookahead()
        reader.known, reader._first, reader.familiar_columns = self.known, self._first, self.familiar_columns
        return reader

    def _table(self, part: Part, split: str) -> Table:
        usual = self._first.table.has_header if self._first else had_header(self._named_columns())
        open_as = partial(self._open, part, split=split)
        return self._shaped(opened(open_as, self.header_hint, self.reading, self.options.header, usual))

    def _labelled(self, part: Part, split: str) -> LabelledTable:
        first, table = self._first, self._table(part, split)
        if first and table.columns == first.table.columns:
            found = first._replace(table=table)
        elif first and split == "test" and self._lacks_labels(table, first):
            return LabelledTable(table, [], [])
        else:
            inputs = self._input_columns(table)
            found = LabelledTable(table, inputs, self._label_columns(table, inputs))
        if both := set(found.labels) & set(found.inputs):
            raise InputError(
                f"The column {min(both)!r} cannot be both the {self.input_role} and the label. The columns are "
                f"{listing(table.columns)}: choose with --data.{self.input_role}_column and {_OPTION}."
            )
        table.require_values(found.labels, self.reading)
        self._first = first or found
        return found

    def _lacks_labels(self, table: Table, first: LabelledTable) -> bool:
        names = {plain(name) for name in first.labels}
        is_named = table.has_header and (names & set(map(plain, table.columns)) or self._obvious_labels(table))
        return not is_named and len(table.columns) < len(first.table.columns)

    def _obvious_labels(self, table: Table) -> list[str]:
        return [] if self.options.label_column is not None else columns.obvious_columns(table, columns.LABEL)

    def _named_labels(self, table: Table) -> list[str]:
        """Returns the label columns if an option, an obvious name or the training data settles them."""
        if (chosen := self._chosen("label_column", table)) is not None:
            return columns.chosen_columns(table, chosen, _OPTION)
        familiar = self._first.labels if self._first else self.known.keys if self.known else []
        is_familiar = table.has_header and familiar and set(familiar) <= set(table.columns)
        if self._obvious_labels(table) and not (is_familiar and self.known and self.known.scale):
            return [columns.choose_column(table, None, columns.LABEL, _OPTION)]
        return familiar if is_familiar else []

    def _label_columns(self, table: Table, inputs: list[str]) -> list[str]:
        if named := self._named_labels(table):
            return named
        table.require_values(table.columns, self.reading)
        taken = {*map(plain, inputs), plain(self.options.group_column)}
        found = profiles(table, [name for name in table.columns if plain(name) not in taken])
        how = "save it with a comma or a tab before or after each"
        require(found, f"{table.name} has no column for a label: {how}.{self.without_labels}")
        numbers = [own for own in found if own.is_number and not _ID.search(own.name.lower())]
        quantities = [own.name for own in numbers if own.is_quantity or (len(found) == 1 and not is_unnamed(own.name))]
        likely = [own.name for own in found if self._may_be_label(own)]
        if getattr(self.options, "regression", None):
            likely = [own.name for own in numbers]
        targets = [own.name for own in found if _may_be_target(own)]
        flags = [own.name for own in found if own.is_flag]
        if len(likely) > 1 and set(likely) <= set(flags) and not self.is_closed:
            likely = flags
        elif len(likely := likely or quantities or targets) != 1:
            unclear = columns.unclear(table, "label", _OPTION, list(dict.fromkeys([*likely, *quantities])))
            raise InputError(f"{unclear}{'' if likely else self.without_labels}")
        rivals = [name for name in targets if name not in likely]
        # Two columns of 0 and 1 may be two labels, or a label and a feature.
        if not self.is_closed and (rivals or len(likely) == 2):
            choices = " or ".join(f"{_OPTION} {as_typed(table, [name])}" for name in [*likely, *rivals][:4])
            several = f", or {_OPTION} {as_typed(table, likely)} for several labels an example" if likely[1:] else ""
            self.reading.unsettled(
                f"In {table.name}, {listing(likely + rivals)} could each be the label: choose with {choices}{several}."
            )
        return likely

    def _may_be_label(self, column: Profile) -> bool:
        if not self.known:
            return column.is_category
        if self.known.scale:
            return column.is_number
        return 2 * sum(column.values[key] for key in self.known.keys) > column.rows

    def _chosen(self, option: str, table: Table) -> columns.Choice:
        if (own := getattr(self.options, option)) not in (None, "", []):
            return own
        names = columns.column_names(familiar := self.familiar_columns.get(option))
        if table.has_header and all(map(is_unnamed, names)):
            return familiar if names and set(names) <= set(table.columns) else None
        # Joined columns have no obvious stand-in: with one of them missing, the scores would fall unexplained.
        applies = len(set(names)) > 1 or any(plain(name) in map(plain, table.columns) for name in names)
        return familiar if applies else None

    def _named_columns(self, *options: str) -> list[str]:
        choices = [*(getattr(self.options, option) for option in options), *self.familiar_columns.values()]
        return [name for choice in choices for name in columns.column_names(choice)]


def _may_be_target(column: Profile) -> bool:
    """Tells whether a column holds numbers that are not ids. Whole numbers are ids if they are unnamed or only rise."""
    values = list(column.values)
    if len(values) < 3 or 10 * sum(map(is_number, values)) <= 9 * len(values) or _ID.search(column.name.lower()):
        return False
    is_whole = all(map(str.isdecimal, values))
    is_id = is_unnamed(column.name) or column.name.endswith(("Id", "ID"))
    return not (is_whole and (is_id or values == sorted(values, key=int)))
