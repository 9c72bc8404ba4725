"""What a report says, and its files other than the page."""

import csv
import json
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text
from pydantic import TypeAdapter

from tests.support import reports
from tests.support.studies import SCORE, record
from triptych.cli.studies import print_report
from triptych.studies.cost import Cost
from triptych.studies.origin import Command
from triptych.studies.records import Record
from triptych.studies.report import Report, Table, write_report
from triptych.studies.report.latex import latex_tables
from triptych.studies.tuning import Search

NAME = r"=β_1 Δ²→∞é <script>alert(1)</script> & 50% $x^{ | [a] \input #~"
NOISE = [0.001, -0.002, 0.002, -0.001, 0, 0.0015]
PAPER = r"""\documentclass{article}\usepackage{amssymb,booktabs,graphicx}
\setlength{\textwidth}{5.5in}\setlength{\textheight}{9in}
\begin{document}\input{report.tex}\input{report-figures.tex}\end{document}
"""


def around(centre, name, **more):
    """The noise is another for each name, so that pairing does not cancel it."""
    return record([centre + NOISE[(seed + len(name)) % 6] for seed in range(6)], name, **more)


def commands(report):
    return [shlex.split(str(advice.command)) for advice in report.cautions if advice.command]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    series = [replace(SCORE, name=name, length=(n, "pairs")) for name, n in (("score", 8), ("score_2x", 16))]
    records = []
    for name, values in {"first": [0.5, 0.6, 0.55], NAME: [0.9, 1.0, 0.96]}.items():
        facts = {"series": series, "curves": {0: {1: 0.1, 2: 0.2}}, "state_bytes": 64 * len(name)}
        search = Search("validation/score", {0.1: 0.4, 0.2: 0.5}, 0.2)
        records.append(record(values, name, series[0], search=search, **facts))
        records[-1].scores["score_2x"] = {0: 0.25, 1: 0.3}
    costs = {own.label: Cost("So.", 9, 4, [8, 16], [1, 2], [3, 4], [5, None], [7, 8]) for own in records}
    write_report(
        report := Report("Verdicts", records, costs=costs), (folder := tmp_path_factory.mktemp("a")) / "report"
    )
    return report, folder


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    report = reports.bench(tasks=("selective_copy", "permutation", "language_model"))
    write_report(report, (folder := tmp_path_factory.mktemp("large")) / "report")
    return report, folder


def test_json_and_csv_hold_the_numbers_and_json_rebuilds_the_records(written):
    report, folder = written
    stored = json.loads((folder / "report.json").read_bytes())
    assert TypeAdapter(list[Record]).validate_python(stored["records"]) == report.records
    with (folder / "report.csv").open(encoding="utf-8", newline="") as file:
        row = list(csv.DictReader(file))[1]
    assert (row["name"], stored["comparisons"][1]["name"]) == (f"'{NAME}", NAME)
    assert float(row["difference"]) == stored["comparisons"][1]["difference"] == pytest.approx(1.21 / 3)


def test_each_figure_is_saved_for_a_paper_and_linked(written):
    folder = written[1]
    for figure in ("report", "report-learning", "report-lengths", "report-state", "report-cost"):
        assert ElementTree.parse(folder / f"{figure}.svg").getroot().tag.endswith("svg")
        assert b"/Type3" not in (pdf := (folder / f"{figure}.pdf").read_bytes())
        assert pdf.startswith(b"%PDF")
        assert f"]({figure}.png)" in (folder / "report.md").read_text(encoding="utf-8")


def test_markdown_and_the_terminal_lead_with_the_conclusion(written, capsys):
    report, folder = written
    print_report(report, folder / "report", report.details, as_json=False)
    assert capsys.readouterr().out.split("\n")[1] == f"{NAME} is better than first on a"
    heading = (folder / "report.md").read_text(encoding="utf-8").partition("\n")[0]
    assert re.sub(r"\\(.)", r"\1", heading) == f"# {NAME} is better than first on a"
    assert "<script>" not in heading


def test_a_later_report_removes_only_the_figures_of_the_earlier_one(written, tmp_path):
    folder = shutil.copytree(written[1], tmp_path / "study")
    (folder / "report-notes.pdf").write_text("mine")
    write_report(Report("", [record([], "first"), record([], "b")]), folder / "report")
    assert {path.name for path in folder.glob("*.pdf")} == {"report.pdf", "report-notes.pdf"}


@pytest.mark.parametrize(
    ("centres", "headline"),
    [
        ({"b": [0.6]}, "b is better than first on x"),
        ({"b": [0.5, 0.5]}, "b is equivalent to first on x and y"),
        ({"b": [0.6, 0.4]}, "b against first: better on x, worse on y"),
        ({"b": [0.6, 0.6, 0.4, 0.5]}, "b against first: better on 2 scores, worse on 1, equivalent on 1"),
        ({"b": [0.6], "c": [0.4]}, "b is better than first"),
        ({"b": [0.6, 0.4], "c": [0.4, 0.4]}, "b is better than first on some score, but worse on another"),
        ({"b": [0.5], "c": [0.4]}, "None of 2 variants is shown to be better than first, and 1 is worse"),
        ({"b": [0.5], "c": [0.5]}, "All 2 variants are equivalent to first"),
    ],
)
def test_the_headline_says_what_the_verdicts_say(centres, headline):
    records = []
    for number, config in enumerate("xyzw"[: len(centres["b"])]):
        named = {"first": 0.5} | {name: own[number] for name, own in centres.items()}
        records += [record([at + noise for noise in 2 * NOISE], name, config=config) for name, at in named.items()]
    assert Report("", records).headline == headline


def test_one_seed_shows_its_difference_without_a_verdict():
    report = Report("", [record([0.5], "first"), record([0.6])], origin=reports.origin(Command(name="bench")))
    assert report.headline == "One seed is too few for a verdict against first"
    assert [line.strip() for line in report.standings[0].lines] == ["no verdict: a (+0.100 score)"]
    assert commands(report) == [["triptych", "bench", "--seeds", "5"]]


def test_tables_name_their_split_and_seeds_and_leave_out_tasks_without_verdicts(large):
    report = large[0]
    for table in [*report.overviews, *report.details]:
        assert re.search("on test data.* The seeds run from 1 to (24|3)", table.notes[0])
    assert not any("width" in name for table in report.summary_tables for name in table.header)
    assert "recall_4: test/accuracy" in [table.title for table in report.details]


def test_a_probe_has_its_steps_its_solved_seeds_and_its_lower_bound():
    ended = {"endings": {0: "solved", 1: "solved", 2: "cap"}, "steps": {0: 100, 1: 1200, 2: 3000}}
    report = Report("", [record([1, 1, 0.4], "first", **ended), record([0.2, 0.3, 0.4])])
    assert report.step_tables[0].rows == [["first", "2 of 3 (1,200)"]]
    assert [row[1].startswith("≥") for row in report.overviews[0].rows[:2]] == [True, False]
    assert "≥ a lower bound" in report.overviews[0].notes[0]


@pytest.mark.parametrize(
    ("rising", "higher_is_better", "sign"),
    [("b", True, "≥ "), ("a", True, "≤ "), ("b", False, "≤ "), ("a", False, "≥ "), ("ab", True, ""), ("", True, "")],
)
def test_a_difference_is_a_bound_only_if_one_side_alone_is(rising, higher_is_better, sign):
    capped = {"endings": dict.fromkeys(range(6), "cap"), "steps": dict.fromkeys(range(6), 300)}
    measure = replace(SCORE, higher_is_better=higher_is_better)
    sides = {"a": 0.5, "b": 0.75}.items()
    records = [around(at, name, measure=measure, **(capped if name in rising else {})) for name, at in sides]
    (column,) = Report("", records).columns
    assert re.fullmatch(rf"\S {sign}\+0\.250+", column.brief(column.rows[1]))


def test_a_wide_margin_does_not_round_a_difference_away():
    sides = {"a": 0.9, "b": 0.8452}.items()
    records = [around(at, name, measure=reports.ACCURACY, margins={"accuracy": 0.2}) for name, at in sides]
    assert "(−5.5 points)" in Report("", records).standings[0].lines[0]


def test_a_caption_speaks_of_an_interval_only_if_one_is_drawn():
    few = Report("", [record([0.5, 0.52], "first"), record([0.52, 0.51])]).figures[""].caption
    assert ("too few seeds" in few, "A bar is" in few) == (True, False)
    enough = Report("", [around(0.5, "first"), around(0.6, "b")]).figures[""].caption
    assert ("few seeds" in enough, "A bar is" in enough) == (False, True)


@pytest.mark.parametrize(("centre", "claim"), [(0.9, "better"), (0.5, "not clearly worse")])
def test_the_note_on_a_control_says_how_it_did(centre, claim):
    note = Report("", [around(0.5, "first"), around(centre, "none", is_control=True)]).cautions[0]
    assert note.text.startswith(f"On a, the control is {claim} than first,")


def test_notes_that_have_the_same_command_give_it_once():
    records, origin = [around(0.5, "first"), around(0.9, "b")], reports.origin(Command(name="bench"))
    (note,) = Report("", records, {"a, b": "It crashed."}, origin=origin, baseline="b").page_notes
    assert note.text == "1 run failed. The files for a paper still compare with first."
    assert str(note.command) == "triptych bench --baseline b"


def test_a_curve_does_not_jump_when_a_solved_seed_ends():
    curves = {0: {10: 0.5, 20: 1.0}, 1: {10: 0.1, 20: 0.2, 30: 0.3, 40: 0.4}}
    (panel,) = Report("", [record([1, 0.4], curves=curves)]).curves["-learning"].panels
    assert panel.lines["b"].y == pytest.approx([0.3, 0.6, 0.65, 0.7])


def test_a_variant_has_one_line_through_the_sizes_of_its_state():
    sizes = {"large": (4096, 0.9), "small": (256, 0.3), "other": (None, 0.1)}
    records = [record([y, y], config=name, state_bytes=x, is_judged=x != 256) for name, (x, y) in sizes.items()]
    (panel,) = Report("", records).curves["-state"].panels
    assert panel.lines["b"][:2] == ([256, 4096], [0.3, 0.9])


def test_the_command_for_more_seeds_keeps_the_first_round_and_names_the_chosen_baseline():
    records = [record([0.5, 0.52], "first", rounds=[2]), record([0.52, 0.51], "it's b", rounds=[2])]
    command = Command(name="ablate", options={"config": ["my task.yaml"], "max_seeds": 2}, overrides=["--a.b=$HOME;"])
    report = Report("", records, origin=reports.origin(command), baseline="it's b")
    (words,) = commands(report)
    options = dict(zip(words[2:-1:2], words[3::2], strict=True))
    needed = str(report.comparisons[1].seeds_needed)
    assert options == {"--config": "my task.yaml", "--max_seeds": needed, "--seeds": "2", "--baseline": "it's b"}
    said = subprocess.run(["sh", "-c", f"printf '%s\\n' {report.cautions[0].command}"], capture_output=True, text=True)
    assert said.stdout.splitlines() == words


@pytest.mark.parametrize(
    ("rates", "edge", "tune"),
    [((1, 2, 4, 8), "highest", "0.5,1,2,4,8"), ((0.5, 1, 2, 4), "lowest", "0.125,0.25,0.5,1,2")],
)
def test_the_command_for_a_rate_at_the_edge_keeps_the_grid_and_goes_past_it(rates, edge, tune):
    search = Search("score", {rate / 1000: 0.5 for rate in rates}, 0.001, edge)
    origin = reports.origin(Command(name="bench", arguments=["b"], tune=(0.5, 1, 2)))
    report = Report("", [around(0.5, "first"), around(0.9, "b", search=search)], origin=origin)
    assert commands(report) == [["triptych", "bench", "b", "--tune", tune]]
    assert len(report.warnings) == 1


def test_the_command_for_a_lower_bound_doubles_the_cap_of_that_task_alone():
    capped = {"endings": dict.fromkeys(range(6), "cap"), "steps": dict.fromkeys(range(6), 300)}
    records = [around(0.9, "first"), around(0.5, "b", **capped), around(0.9, "first", config="real")]
    command = Command(name="ablate", options={"config": ["in/a.yaml", "real.yaml"]}, folder=Path("study"))
    command = replace(command, overrides=["--trainer.max_steps", "300", "--a.b", "1", "--trainer.max_epochs=2"])
    (words,) = commands(Report("", records, origin=reports.origin(command)))
    assert words[2:6] == ["--config", "in/a.yaml", "--run_dir", "study-longer"]
    assert words[6:] == ["--a.b", "1", "--trainer.max_epochs=-1", "--trainer.max_steps=600"]


def test_a_fault_is_said_once_for_all_of_its_tasks():
    records = []
    for config in "xy":
        broken = [f"b breaks padding (by {ord(config)})"]
        records += [around(0.5, "first", config=config), around(0.9, "b", config=config, broken_invariants=broken)]
    assert [advice.text for advice in Report("", records).cautions] == ["On x and y, b: breaks padding (by 120)."]


def test_every_figure_fits_a_page_with_all_of_its_text_readable(written, large):
    for name, (_, figure) in [*written[0].figures.items(), *large[0].figures.items()]:
        assert (figure.get_figwidth(), figure.get_figheight() < 7.9) == (5.5, True), name
        renderer, room = FigureCanvasAgg(figure).get_renderer(), figure.bbox.padded(1)
        for text in figure.findobj(lambda part: isinstance(part, Text) and part.get_visible() and part.get_text()):
            assert text.get_fontsize() >= 7
            assert all(room.contains(*corner) for corner in text.get_window_extent(renderer).corners()), text


def test_a_name_that_pdflatex_cannot_set_is_warned_of_wherever_the_latex_is(written, tmp_path, caplog):
    write_report(Report("", [record([0.5], "first"), record([0.6], "注意")]), tmp_path / "report")
    for name in ("report.tex", "report-figures.tex", "report.html"):
        assert "XeLaTeX" not in (written[1] / name).read_text(encoding="utf-8")
        assert "XeLaTeX or LuaLaTeX, and a font that has 意注." in (tmp_path / name).read_text(encoding="utf-8")
    assert caplog.text.count("needs XeLaTeX") == 1


def test_latex_opens_and_closes_quotes():
    (source,) = latex_tables([Table("""[a] "mine", it's ('b')""", ["", "a"], [["b", "1"]])], "report").values()
    assert "{``}mine'', it's ({`}b')" in source


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex: see CONTRIBUTING.md")
def test_the_latex_compiles_with_its_figures_and_fits_the_page(written, large):
    for _, folder in (written, large):
        (folder / "paper.tex").write_text(PAPER)
        subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=folder, check=True, stdin=subprocess.DEVNULL)
        log = (folder / "paper.log").read_text(errors="replace")
        assert not re.findall("Overfull.*|Float too large.*", log)
        figures = {path.stem for path in folder.glob("report*.pdf")}
        labels = re.findall(r"\\newlabel{(.+?)}", (folder / "paper.aux").read_text(errors="replace"))
        assert {"tab:report-cost", *(f"fig:{name}" for name in figures)} <= set(labels)
        assert len(set(labels)) == len(labels)
    assert {"report-task-permutation", "report-task-language-model"} <= figures
