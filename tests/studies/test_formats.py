import csv
import json
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from pydantic import TypeAdapter

from tests.support.browser import DRIVER, open_browser, requests
from tests.support.studies import SCORE, record
from triptych.studies.cost import Cost
from triptych.studies.formats import latex, write_report
from triptych.studies.records import Record
from triptych.studies.report import Report, Table
from triptych.studies.tuning import Search

NAME = r"=β_1 Δ²→∞é <script>alert(1)</script> & 50% $x^{ | [a] \input #~"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    series = [replace(SCORE, name=name, length=(n, "pairs")) for name, n in (("score", 8), ("score_2x", 16))]
    records = []
    for name, values in {"first": [0.5, 0.6, 0.55], NAME: [0.9, 1.0, 0.96]}.items():
        search = Search("validation/score", {0.1: 0.4, 0.2: 0.5}, 0.2)
        records.append(record(values, name, series[0], series=series, curves={0: {1: 0.1, 2: 0.2}}, search=search))
        records[-1].scores["score_2x"] = {0: 0.25, 1: 0.3}
    costs = {own.label: Cost("So.", 9, 4, [8, 16], [1, 2], [3, 4], [5, None], [7, 8]) for own in records}
    write_report(
        report := Report("Verdicts", records, costs=costs), (folder := tmp_path_factory.mktemp("a")) / "report"
    )
    return report, folder


def test_json_and_csv_hold_the_numbers_and_json_rebuilds_the_records(written):
    report, folder = written
    stored = json.loads((folder / "report.json").read_bytes())
    assert TypeAdapter(list[Record]).validate_python(stored["records"]) == report.records
    with (folder / "report.csv").open(encoding="utf-8", newline="") as file:
        row = list(csv.DictReader(file))[1]
    assert (row["name"], stored["comparisons"][1]["name"]) == (f"'{NAME}", NAME)
    assert float(row["difference"]) == stored["comparisons"][1]["difference"] == pytest.approx(1.21 / 3)


@pytest.mark.parametrize("figure", ["report", "report-learning", "report-lengths", "report-cost"])
def test_each_figure_is_saved_for_a_paper_and_linked(written, figure):
    folder = written[1]
    assert ElementTree.parse(folder / f"{figure}.svg").getroot().tag.endswith("svg")
    assert b"/Type3" not in (pdf := (folder / f"{figure}.pdf").read_bytes())
    assert pdf.startswith(b"%PDF")
    assert f"]({figure}.png)" in (folder / "report.md").read_text(encoding="utf-8")


@pytest.mark.skipif(not DRIVER, reason="needs chromedriver")
def test_the_page_shows_names_as_text_and_needs_no_network(written):
    with open_browser() as browser:
        browser.get(address := (written[1] / "report.html").as_uri())
        assert browser.find_element("css selector", "td.better").text == "0.953 ± 0.125 ▲†"
        assert browser.find_elements("css selector", "tbody th")[1].text == NAME
        assert browser.execute_script("return [...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
        assert (requests(browser), browser.find_elements("css selector", "script")) == ([address], [])


def test_a_name_that_pdflatex_cannot_set_is_warned_of(caplog):
    assert "XeLaTeX" not in latex([Table("Δ", ["a"], [[NAME]])]) + caplog.text
    assert "font that has 意注." in latex([Table("a", ["a"], [["注意"]])])
    assert "needs XeLaTeX" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex: on Debian, install texlive-latex-extra")
def test_the_latex_tables_compile(written):
    start = r"\documentclass{article}\usepackage{adjustbox,amssymb,booktabs}"
    (written[1] / "paper.tex").write_text(start + r"\begin{document}\input{report.tex}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=written[1], check=True, stdin=subprocess.DEVNULL)
