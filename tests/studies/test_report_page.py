"""A study's page, in a real browser."""

import base64
import shlex
import subprocess
from dataclasses import replace

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from tests.support import reports
from tests.support.browser import DRIVER, open_browser, requests
from tests.support.commands import wait_until
from triptych.studies.comparisons import compare
from triptych.studies.report import write_report
from triptych.studies.report.page import page
from triptych.studies.verdicts import VERDICTS

pytestmark = pytest.mark.skipif(not DRIVER, reason="needs chromedriver: see CONTRIBUTING.md")

MARKUP = "</script></title><img src=a.png> {{ 1 + 1 }} \"'&"
MARKS = dict(zip(VERDICTS, "▲▼≈?", strict=True))
CELLS = """
return [...document.querySelector(".matrix tbody").rows].map((row) => [...row.cells].map((cell) => cell.textContent));
"""
SMALLEST_TEXT = """
const sizes = [];
for (const part of document.querySelectorAll("body *")) {
  const hasText = [...part.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
  if (!hasText || !part.checkVisibility() || part.tagName === "title") continue;
  const matrix = part.getScreenCTM?.() ?? { a: 1, b: 0 };
  sizes.push(parseFloat(getComputedStyle(part).fontSize) * Math.hypot(matrix.a, matrix.b));
}
return Math.min(...sizes);
"""
COLOURS = """
const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
const painted = (...colours) => {
  for (const colour of colours) (pen.fillStyle = colour), pen.fillRect(0, 0, 1, 1);
  return [...pen.getImageData(0, 0, 1, 1).data.slice(0, 3)];
};
const paper = getComputedStyle(document.body).backgroundColor;
return [...document.querySelectorAll("h1, .aside, .matrix a")].map(getComputedStyle).map(
  (style) => [painted(style.color), painted(paper, style.backgroundColor)]
);
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pages")


@pytest.fixture(scope="module")
def browser(folder):
    with open_browser(folder / "downloads") as opened:
        yield opened


@pytest.fixture(scope="module")
def bench(folder):
    report = reports.bench()
    (folder / "bench.html").write_text(page(report, [], [""] * len(report.summary_tables)), encoding="utf-8")
    return report


@pytest.fixture
def show(browser, bench, folder):
    """Opens a page. Whatever a test then does, the page may log no error and ask for nothing."""
    addresses = set()

    def opened(name="bench", width=1280, height=800, scheme="light", scripts=True):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        browser.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        )
        browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": not scripts})
        browser.get("about:blank")
        browser.get(address := (folder / f"{name}.html").as_uri())
        addresses.add(address)
        return browser

    requests(browser)
    yield opened
    assert browser.get_log("browser") == []
    assert set(requests(browser)) == addresses


def find(shown, selector):
    return shown.find_element("css selector", selector)


def texts(shown, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((part) => part.textContent.trim())"
    return shown.execute_script(script, selector)


def box(shown, element):
    return shown.execute_script("return arguments[0].getBoundingClientRect().toJSON()", element)


def press(shown, *keys):
    ActionChains(shown).send_keys(*keys).perform()


def assert_shows(shown, comparisons):
    """Compares each cell of the table with the verdict and the difference that it stands for."""
    rows = shown.execute_script(CELLS)
    cells = {name: iter(others) for name, *others in rows}
    for row in (row for row in comparisons if row.record.is_judged):
        cell = next(cells[row.record.label])
        if row.verdict in VERDICTS:
            mark, *_, number = cell.replace("−", "-").rstrip("†").split()
            factor, half_a_digit = 100 if "accuracy" in row.metric else 1, 0.51 * 10 ** -len(number.partition(".")[2])
            assert mark == MARKS[row.verdict]
            assert float(number) == pytest.approx(factor * row.difference.mean, abs=half_a_digit)
        else:
            assert cell[0] not in MARKS.values()


def test_every_verdict_and_its_size_is_on_the_first_screen(show, bench):
    shown = show()
    corner = box(shown, find(shown, ".matrix tbody tr:last-child td:last-child"))
    assert (corner["bottom"] < 800, corner["right"] < 1280) == (True, True)
    assert_shows(shown, bench.comparisons)
    assert "loss, lower is better" in find(shown, ".matrix thead").text


def test_any_row_can_be_the_baseline(show, bench):
    shown = show()
    chooser = Select(find(shown, "#baseline"))
    assert [option.text for option in chooser.options] == reports.LABELS
    for label, variant in (("DeltaNet", "deltanet"), ("Softmax", None)):
        chooser.select_by_visible_text(label)
        wait_until(lambda label=label: texts(shown, ".matrix tbody th")[0] == label)
        assert_shows(shown, compare(bench.records, variant))
        assert all(("--baseline deltanet" in text) == bool(variant) for text in texts(shown, "#verdicts code"))


def test_an_undecided_cell_explains_itself_and_has_its_seeds_and_a_command_to_copy(show, bench):
    shown = show()
    row = next(row for row in bench.comparisons if row.verdict == "undecided" and row.metric == "test/accuracy_2x")
    place = f"{row.record.label}, {row.record.title} at {row.measure.length[0]}"
    find(shown, f'.matrix [aria-label^="{place}"]').click()
    said = find(shown, "dialog").text
    for part in (row.record.description, "2 times the length in training", "higher is better", "Guessing gets"):
        assert part in said
    seeds = [line.split()[:2] for line in find(shown, "dialog tbody").text.splitlines()]
    assert seeds == [[str(seed), f"{100 * value:.1f}"] for seed, value in row.values.items()]
    shown.execute_cdp_cmd(
        "Browser.grantPermissions", {"permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]}
    )
    find(shown, "dialog .copy").click()
    wait_until(lambda: find(shown, "dialog .copy").text == "Copied")
    copied = shlex.split(shown.execute_script("return navigator.clipboard.readText()"))
    assert copied == [*shlex.split(str(bench.command)), "--seeds", "6", "--max_seeds", str(row.seeds_needed)]


def test_the_keyboard_moves_through_the_table_opens_a_cell_and_comes_back(show):
    shown = show()
    find(shown, "#baseline").send_keys(Keys.TAB)
    press(shown, Keys.DOWN, Keys.DOWN, Keys.RIGHT)
    cell = shown.switch_to.active_element
    assert cell.accessible_name.startswith("GLA, Recall at 32 pairs")
    press(shown, Keys.ENTER)
    assert texts(shown, "dialog[open] .grid b") == ["Softmax", "GLA"]
    press(shown, Keys.ESCAPE)
    assert shown.switch_to.active_element == cell
    press(shown, Keys.TAB)
    assert shown.switch_to.active_element.text == "Copy"


def test_a_phone_keeps_names_beside_their_verdicts_and_all_text_readable(show):
    shown = show(width=375, height=667)
    assert box(shown, find(shown, ".standings details:nth-child(5)"))["bottom"] < 667
    shown.execute_script("for (const details of document.querySelectorAll('details:not(.row)')) details.open = true")
    shown.execute_script("document.querySelector('.matrix').parentElement.scrollLeft = 2000")
    name, last = (box(shown, find(shown, f".matrix tbody tr > {part}")) for part in ("th", ":nth-last-child(2)"))
    assert 0 <= name["left"] < name["right"] <= last["left"] < last["right"] <= 375
    assert shown.execute_script("return document.documentElement.scrollWidth") == 375
    assert shown.execute_script(SMALLEST_TEXT) >= 11


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_the_contrast_that_wcag_asks_for(show, scheme):
    def luminance(colour):
        linear = [part / 255 / 12.92 if part < 11 else ((part / 255 + 0.055) / 1.055) ** 2.4 for part in colour]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    for ink, paper in (map(luminance, pair) for pair in show(scheme=scheme).execute_script(COLOURS)):
        assert (ink / paper if scheme == "dark" else paper / ink) >= 4.5


def test_print_loses_no_verdict_at_the_right_edge(show, bench, tmp_path):
    printed = show(scheme="dark").execute_cdp_cmd("Page.printToPDF", {"paperWidth": 8.27, "paperHeight": 11.69})
    (tmp_path / "page.pdf").write_bytes(base64.b64decode(printed["data"]))
    text = subprocess.run(["pdftotext", "-layout", tmp_path / "page.pdf", "-"], capture_output=True, text=True).stdout
    first_sheet, tasks = text.partition("\f")[0], text.partition("Task by task")[2]
    for verdict in ("better", "worse"):
        count = sum(row.verdict == verdict for row in bench.comparisons)
        assert first_sheet.count(MARKS[verdict]) == count + 1  # The key has one more.
        assert tasks.count(f"{MARKS[verdict]} {verdict}") == count


def test_the_last_printed_sheet_holds_all_of_what_was_run(show, folder, tmp_path):
    report = reports.ablation()
    (folder / "short.html").write_text(page(report, [], [""] * len(report.summary_tables)), encoding="utf-8")
    shown = show("short")
    for inches in (7, 8, 9, 10, 11):
        printed = shown.execute_cdp_cmd("Page.printToPDF", {"paperHeight": inches})
        (tmp_path / "page.pdf").write_bytes(base64.b64decode(printed["data"]))
        text = subprocess.run(["pdftotext", tmp_path / "page.pdf", "-"], capture_output=True, text=True).stdout
        assert "What was run" in text.split("\f")[-2]


def test_the_page_reads_without_its_script(show, bench):
    shown = show(scripts=False)
    assert find(shown, "h1").text == bench.headline
    assert find(shown, ".matrix").is_displayed()
    assert not find(shown, "#baseline").is_displayed()


def test_the_page_alone_holds_the_files_for_a_paper_and_shows_names_as_text(show, folder, tmp_path):
    report = reports.ablation()
    named = [replace(own, label=MARKUP) if own.changes else own for own in report.records]
    write_report(replace(report, records=named, notes=[MARKUP]), tmp_path / "report")
    (tmp_path / "report.html").rename(folder / "sent.html")
    shown = show("sent")
    Select(find(shown, "#baseline")).select_by_index(1)
    wait_until(lambda: texts(shown, ".matrix tbody th")[0] == MARKUP)
    assert (MARKUP in shown.title, texts(shown, ".notes p")[-1], texts(shown, "img")) == (True, MARKUP, [])
    for fact in (
        "2026-03-04",
        "0.3.0",
        "ab12" * 10,
        "A CPU",
        f"Mine in mine.py, SHA-256 {'5e' * 32}",
        "triptych ablate",
    ):
        assert fact in find(shown, "#origin").text
    for name in ("report.tex", "report-task-documents.pdf"):
        find(shown, f'[download="{name}"]').click()
        saved, expected = folder / "downloads" / name, (tmp_path / name).read_bytes()
        wait_until(lambda saved=saved, expected=expected: saved.exists() and saved.read_bytes() == expected)
