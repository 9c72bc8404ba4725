"""Says once what qualifies a study's verdicts, each time with the command that deals with it."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from triptych.studies.comparisons import MOST_SEEDS, Comparison
from triptych.studies.matching import TOLERANCE, is_matched
from triptych.studies.origin import Command, without_folders
from triptych.studies.records import Record
from triptych.studies.report.columns import has_one_seed
from triptych.studies.report.wording import counted, joined
from triptych.studies.tuning import STILL_RISING
from triptych.studies.verdicts import BETTER, OTHER_TOKENS, STILL_IMPROVING, UNDECIDED

_ENOUGH_TO_START = 5


class Advice(NamedTuple):
    text: str
    purpose: str = ""
    """Says what the command is for, as in "To widen the search"."""
    command: Command | None = None
    is_warning: bool = False
    """A warning is also logged."""


def next_step(row: Comparison, command: Command | None) -> Advice | None:
    """Says what would give one comparison a verdict."""
    if row.verdict == STILL_IMPROVING and row.baseline:
        return _longer([row.record, row.baseline], "", command)
    if has_one_seed(row):
        return Advice("", "To get a verdict", _with_enough_seeds(command))
    if row.verdict != UNDECIDED:
        return None
    if row.rematches_due:
        return Advice("", "To try the other learning rates", command)
    if row.depends_on_rate:
        return Advice("The verdict depends on the learning rate, so more seeds may not settle it.")
    if seeds := row.seeds_needed:
        return Advice(f"Up to {seeds} seeds settle it four times in five.", "To add them", _seeds(row, seeds, command))
    text = f"At this noise it may take over {MOST_SEEDS:,} seeds, though more seeds may show less noise."
    return Advice(text, "To double them", _seeds(row, 2 * max([len(row.seeds), *row.record.rounds]), command))


def cautions(rows: Sequence[Comparison], failures: Mapping[str, str], command: Command | None) -> list[Advice]:
    """Lists everything that a reader should know before quoting a verdict, the gravest first."""
    records = list({(row.record.config, row.record.variant): row.record for row in rows}.values())
    found = [*_failures(records, failures, command), *_faults(rows), *_devices(records, command), *_unfair(rows)]
    found += _controls(rows)
    if edges := [own for own in records if own.search and own.search.edge]:
        text = f"The best learning rate is at the edge of the grid for {_places(edges)}. A wider --tune may raise "
        found.append(Advice(f"{text}those scores.", "To widen the search", _wider(edges, command), is_warning=True))
    if rising := [row.record for row in rows if row.is_lower_bound]:
        text = f"Runs of {_places(rising)} were still improving at their cap, so those scores are only bounds."
        found.append(_longer(rising, text, command))
    return merged([*found, *_open(rows, command)])


def merged(notes: Iterable[Advice]) -> list[Advice]:
    """Joins the notes that have the same command, so that it is given once."""
    found: dict[str, Advice] = {}
    for note in notes:
        if first := found.get(key := str(note.command or note.text)):
            purpose = f"{first.purpose}, and {note.purpose[:1].lower()}{note.purpose[1:]}"
            note = first._replace(text=f"{first.text} {note.text}", purpose=purpose) if note.command else first
        found[key] = note
    return list(found.values())


def has_equal_size(row: Comparison) -> bool:
    own, target = row.record.parameters, row.baseline and row.baseline.parameters
    return not (own and target) or is_matched(own, target)


def _failures(records: list[Record], failures: Mapping[str, str], command: Command | None) -> Iterator[Advice]:
    short = [own for own in records if own.failed_seeds and any(own.scores.values())]
    if failures or short:
        text = f"{counted(len(failures) or sum(own.failed_seeds for own in short), 'run')} failed."
        text += f" The means of {_places(short)} are those of the other seeds." * bool(short)
        yield Advice(text, "To try the failed runs again", command)


def _faults(rows: Sequence[Comparison]) -> Iterator[Advice]:
    def of(row: Comparison) -> list[str]:
        own = row.record
        is_finite = len(row.values) == len(own.scores.get(row.measure.name, ()))
        lost = ["some seeds have a score that is not a finite number, and are left out"] * (not is_finite)
        return [*(f"leaks the future: {leak}" for leak in own.leaks), *own.broken_invariants, *lost]

    return map(Advice, _grouped(rows, of))


def _devices(records: list[Record], command: Command | None) -> Iterator[Advice]:
    if not any(own.devices for own in records):
        return
    text = "Some runs fell back to the CPU, or differ in their kind of device. The report says which."
    again = command and command.changed(run_dir=f"{command.folder}-again")
    yield Advice(text, "To train all on one kind of device", again, is_warning=True)
    for own in records:
        yield from (Advice(f"On {_task(own)}, {own.label}: {note}") for note in own.devices)


def _controls(rows: Sequence[Comparison]) -> Iterator[Advice]:
    """Gives no command. An undecided control is among the open comparisons, and no seed mends a task that is easy."""
    tasks: dict[str, list[str]] = {}
    for row in rows:
        if row.is_blind and row.baseline:
            claim = "better" if row.verdict == BETTER else "not clearly worse"
            tasks.setdefault(f"{claim} than {row.baseline.label}", []).append(_task(row.record))
    for claim, own in tasks.items():
        text = f"On {joined(own)}, the control is {claim}, so the verdicts may say little of attention."
        yield Advice(text, is_warning=True)


def _unfair(rows: Sequence[Comparison]) -> Iterator[Advice]:
    if unlike := [_task(row.record) for row in rows if row.verdict == OTHER_TOKENS]:
        yield Advice(
            f"On {joined(unlike)}, the variants have different tokenizers, so a score for each token gets no verdict. "
            "For a language model, compare the bits_per_byte of `triptych evaluate`.",
            is_warning=True,
        )
    if unmatched := [row.record for row in rows if row.record.should_match and not has_equal_size(row)]:
        yield Advice(
            f"The parameters of {_places(unmatched)} differ from the baseline's by more than {TOLERANCE:.0%}, although "
            "the feed-forward size was fitted."
        )
    pairs = [(row.record, row.baseline) for row in rows if row.has_unequal_convolution]
    if convolving := [own for pair in pairs for own in pair if own and own.has_own_convolution]:
        yield Advice(
            f"The mixer of {_places(convolving)} has a short convolution that the other side lacks, which alone can "
            "decide a verdict. In a built-in mixer, --model.core.mixer_args.convolution 0 turns it off.",
            is_warning=True,
        )


def _open(rows: Sequence[Comparison], command: Command | None) -> Iterator[Advice]:
    if any(map(has_one_seed, rows)):
        yield Advice("One seed says nothing of the noise.", "To get verdicts", _with_enough_seeds(command))
    undecided = [row for row in rows if row.verdict == UNDECIDED]
    if waiting := [row for row in undecided if row.rematches_due]:
        text = f"In {counted(len(waiting), 'comparison')}, a side has yet to be tried at other learning rates."
        yield Advice(text, "To try them", command)
    if not (others := [row for row in undecided if not row.rematches_due]):
        return
    text = f"{counted(len(others), 'comparison')} {'are' if len(others) > 1 else 'is'} undecided."
    if needed := [row.seeds_needed for row in others if row.seeds_needed]:
        seeds = statistics.median_high(needed)
        settled = sum(count <= seeds for count in needed)
        which = "it" if len(others) == 1 else "all of them" if settled == len(others) else f"{settled} of them"
        yield Advice(
            f"{text} Up to {seeds} seeds should settle {which}.", "To add seeds", _seeds(others[0], seeds, command)
        )
    elif step := next_step(others[0], command):
        yield step._replace(text=f"{text} {step.text}")


def _with_enough_seeds(command: Command | None) -> Command | None:
    return command and command.changed(seeds=_ENOUGH_TO_START, max_seeds=None)


def _seeds(row: Comparison, most: int, command: Command | None) -> Command | None:
    """Keeps the first round, which would otherwise follow from the new budget."""
    return command and command.changed(seeds=min(row.record.rounds, default=len(row.seeds)), max_seeds=most)


def _wider(edges: list[Record], command: Command | None) -> Command | None:
    """Keeps every rate that was tried, so that its runs serve again, and adds the next one."""
    if not (command and command.tune):
        return None
    factors = set(command.tune)
    for search in filter(None, (own.search for own in edges)):
        fixed_end = min if search.edge == "highest" else max  # The grid has grown at its other end only.
        own_rate = fixed_end(search.scores) / fixed_end(command.tune)
        factors |= {rate / own_rate for rate in [*search.scores, search.next_rate] if rate}
    return command.changed(tune=",".join(dict.fromkeys(f"{factor:.6g}" for factor in sorted(factors))))


def _longer(records: list[Record], text: str, command: Command | None) -> Advice:
    """Doubles the cap, only on these records' tasks, and in another folder so that this report stays."""
    if not command:
        return Advice(text)
    caps = [
        own.steps[seed] / (own.size or 1)  # A config gives its steps at size 1.
        for own in records
        for seed, ending in own.endings.items()
        if ending == STILL_RISING
    ]
    budget, tasks = round(2 * max(caps, default=0)), list(dict.fromkeys(own.task or own.config for own in records))
    if command.name == "bench":
        command = command.changed(tasks=",".join(tasks))
    elif configs := [config for config in command.options.get("config", []) if Path(config).stem in tasks]:
        command = command.changed(config=configs)
    flags = "--trainer.max_epochs=-1", f"--trainer.max_steps={budget}"
    return Advice(text, "To train twice as long", command.changed(*flags, run_dir=f"{command.folder}-longer"))


def _grouped(rows: Sequence[Comparison], notes_of: Callable[[Comparison], list[str]]) -> Iterator[str]:
    """Says each of a variant's notes once, with its tasks, whatever the measurements in its brackets."""
    groups: dict[tuple[str, str], tuple[str, list[str]]] = {}
    for row in rows:
        for note in notes_of(row):
            groups.setdefault((row.record.label, note.partition(" (")[0]), (note, []))[1].append(_task(row.record))
    for (label, _), (note, tasks) in groups.items():
        yield without_folders(f"On {joined(tasks)}, {label}: {note.removeprefix(f'{label} ').rstrip('.')}.")


def _places(records: Iterable[Record]) -> str:
    tasks: dict[str, list[str]] = {}
    for own in records:
        tasks.setdefault(_task(own), []).append(own.label)
    return "; ".join(f"{joined(labels, 5)} on {task}" for task, labels in tasks.items())


def _task(record: Record) -> str:
    return record.title or record.config
