"""The page, in real browsers."""

import base64
import re
import shutil
import subprocess
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

import triptych
from tests.support import tiny
from tests.support.browser import DRIVER, FIREFOX_DRIVER, open_browser, open_firefox, requests
from tests.support.commands import refusal, wait_until
from tests.support.commands import triptych as command
from triptych.inspection.attention import Attention, AttentionMap
from triptych.models.subjects import UNKNOWN, Label, Labels
from triptych.views.page import page_html
from triptych.views.view import AttentionView

MARKUP = "</script></title><img src=a.png> <!-- $data"
TEXT = "rainy bread and cheese and rain"
needs_poppler = pytest.mark.skipif(not shutil.which("pdftoppm"), reason="on Debian, install poppler-utils")


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def browser(request, downloads):
    if (FIREFOX_DRIVER if request.param == "firefox" else DRIVER) is None:
        pytest.skip(f"needs {request.param} and its driver on PATH: see CONTRIBUTING.md")
    with (open_firefox if request.param == "firefox" else open_browser)(downloads) as opened:
        yield opened


@pytest.fixture
def show(browser, tmp_path):
    """Opens a view. Whatever a test then does, the page may log no error and ask for nothing. Only Chromium tells."""
    path, tells = tmp_path / "view.html", browser.name != "firefox"

    def opened(view, address=""):
        path.write_text(view, encoding="utf-8") if isinstance(view, str) else view.save(path)
        browser.get("about:blank")
        ActionChains(browser).w3c_actions.clear_actions()
        travel(browser, (0, 0))
        browser.get(path.as_uri() + address)
        return browser

    if tells:
        requests(browser)
    yield opened
    if tells:
        assert browser.get_log("browser") == []
        assert set(requests(browser)) == {path.as_uri()}


@pytest.fixture
def attend(published):
    return lambda name, item=TEXT, **options: triptych.attend(triptych.load(published(name)), item, **options)


def find(page, selector):
    return page.find_elements("css selector", selector)


def texts(page, selector):
    return [each.text for each in find(page, selector)]


def centre(page, target):
    script = "const box = arguments[0].getClientRects()[0]; return [box.x + box.width / 2, box.y + box.height / 2]"
    return target if isinstance(target, tuple) else page.execute_script(script, target)


def travel(page, *stops, click=False):
    """Moves the mouse as a hand does: through everything that lies between the stops."""
    actions, points = ActionChains(page, duration=0), [centre(page, stop) for stop in stops]
    for start, end in pairwise(points[:1] + points):
        for x, y in np.linspace(start, end, 1 if start == end else 12):
            actions.w3c_actions.pointer_action.move_to_location(round(x), round(y))
    (actions.click() if click else actions).perform()


def choose(page, title, place=0):
    find(page, f'[title="{title}"]')[place].click()


def press(page, *keys):
    ActionChains(page).send_keys(*keys).perform()


def tab_back(page):
    ActionChains(page).key_down(Keys.SHIFT).send_keys(Keys.TAB).key_up(Keys.SHIFT).perform()


def state(page):
    return texts(page, ".chosen, .query")


def styles(page, selector, name):
    script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.style.getPropertyValue(arguments[1]))"
    return page.execute_script(script, selector, name)


def shades(page, selector):
    return torch.tensor(list(map(float, styles(page, selector, "--shade"))))


def colours(page, selector, name="background-color"):
    return np.array([re.findall(r"\d+", colour)[:3] for colour in styles(page, selector, name)], dtype=int)


def ranked_tokens(page, selector):
    return [int(line.get_attribute("data-token")) for line in find(page, f"{selector} li")]


def boxes(page, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.getBoundingClientRect().toJSON())"
    return page.execute_script(script, selector)


def assert_shows(page, selector, weights, panel="main", owners=None):
    """The list starts with the largest weight and its position, and the shades follow the key's scale."""
    place, share = ranked_tokens(page, f"{panel} .strongest")[0], texts(page, f"{panel} .strongest .share")[0]
    place = owners[place] if owners else place
    assert float(weights[place].abs()) == pytest.approx(float(weights.abs().max()), abs=0.01)
    assert float(share.replace("−", "-")[:-1]) / 100 == pytest.approx(float(weights[place]), abs=0.01)
    expected = weights.sign() * (50 * weights.abs()).log1p() / np.log(51)
    torch.testing.assert_close(shades(page, selector), expected, atol=0.03, rtol=0)


def made_up(*rows, kind="encoder"):
    """One head, whose every token has the first row's weights unless it has its own."""
    weights = torch.tensor([*rows, *rows[:1] * (len(rows[0]) - len(rows))])
    labels = Labels([Label(".", " ")] * len(weights))
    return AttentionView(
        Attention("documents", "", {kind: AttentionMap(weights[None, None], [0], labels, labels)}, {}, {})
    )


def review(count, layers=1):
    """A classifier of twelve heads, whose answer draws most on the first word."""
    words = ["disappointment", "incomprehensibility", "cold", "day", "egg", "fig", "gum", "hot"]
    labels = Labels([Label(word, " ") for word in [*words, *(f"w{n}" for n in range(count))][:count]])
    weights = (3 * torch.randn(layers, 12, count, count, generator=torch.Generator().manual_seed(0))).softmax(-1)
    maps = {"encoder": AttentionMap(weights, list(range(layers)), labels, labels)}
    falling = torch.linspace(4, 0, count).softmax(0)
    attributions = {"rollout": falling.flip(0), "relevance": falling}
    return Attention("documents", "negative (99.0%)", maps, attributions, {}, model="reviews")


def test_a_translation_opens_on_its_alignment_and_each_kind_keeps_its_choice(attend, show):
    view = attend("t5", "one two three", target="eins zwei drei")
    page, cross, encoder = show(view), view.attention.map("cross"), view.attention.map("encoder")
    assert texts(page, ".model, h1") == ["t5", "eins zwei drei"]
    in_text = cross.select()[0] * torch.tensor([text in ("one", "two", "three") for text in cross.keys.texts])
    assert_shows(page, ".keys .token", in_text / in_text.sum())
    find(page, "#text")[0].click()
    choose(page, "Layer 0, head 2")
    find(page, ".queries .token")[1].click()
    assert_shows(page, ".keys .token", cross.select(0, 2)[1])
    assert (texts(page, ".matrix .from"), texts(page, ".matrix .to")) == (cross.queries.texts, cross.keys.texts)
    choose(page, "Encoder")
    choose(page, "Layer 1, head 0")
    assert_shows(page, ".queries .token", encoder.select(1, 0)[0])
    assert not find(page, ".keys")[0].is_displayed()
    choose(page, "Cross-attention")
    assert state(page) == ["Layer 0, head 2", "“zwei” looks at"]


@pytest.mark.parametrize(
    ("name", "cell", "chosen"), [("bert", ".token", "“and” (position 4)"), ("vit", ".patch", "patch 1,1")]
)
def test_a_clicked_token_stays_chosen_while_the_mouse_travels_to_another_head(attend, show, name, cell, chosen):
    view = attend(name, tiny.picture("red") if name == "vit" else TEXT)
    page = show(view)
    cells, (head,) = find(page, f".queries {cell}"), find(page, '[title="Layer 0, head 1"]')
    page.execute_script("document.querySelector('.attention').scrollIntoView()")
    travel(page, cells[4], click=True)
    travel(page, cells[4], cells[3])
    assert chosen not in state(page)[1]
    travel(page, cells[3], head, click=True)
    assert state(page) == ["Layer 0, head 1", f"{chosen} looks at"]
    assert_shows(page, ".queries [role=radio]", view.weights()[0, 1, 4 + (name == "vit")])


def test_the_keyboard_moves_by_layer_and_keeps_the_token(attend, show):
    page = show(attend("vit", tiny.picture("red")))
    assert len(find(page, "main [role=radio][tabindex='0']")) == 3
    find(page, ".overview [aria-checked=true]")[0].send_keys(Keys.ARROW_LEFT, Keys.ARROW_UP, Keys.ARROW_UP)
    assert state(page)[0] == "Layer 0, head 2"
    tab_back(page)
    press(page, Keys.ARROW_RIGHT * 2, Keys.ARROW_DOWN, Keys.TAB, Keys.ARROW_DOWN)
    assert state(page) == ["Layer 1, head 2", "patch 1,1 looks at"]
    tab_back(page)
    press(page, Keys.ARROW_RIGHT)
    assert state(page) == ["Layer 1, head 2", "patch 1,2 looks at"]


def test_hebrew_runs_from_the_right_after_a_control_token(show):
    attention = review(3)
    labels = Labels.control("[CLS]") + Labels([Label("הסרט", " "), Label("אכזבה", " ")])
    maps = {"encoder": replace(attention.map(), queries=labels, keys=labels)}
    page = show(AttentionView(replace(attention, maps=maps)))
    assert np.diff([box["left"] for box in boxes(page, ".queries .token")]).max() < 0
    find(page, ".queries .token")[0].send_keys(Keys.ARROW_LEFT)
    assert texts(page, ".query") == ["“הסרט” looks at"]


def test_the_address_holds_the_view(attend, show):
    view = attend("bert", layers=[1])
    page = show(view)
    opening = state(page)
    for control in ("#words", "#text", '[title="Layer 1, head 1"]', '[title="Rollout"]'):
        find(page, control)[0].click()
    find(page, ".queries .token")[2].click()
    Select(find(page, "#sort")[0]).select_by_value("entropy")
    seen, address = texts(page, "main"), page.current_url.partition("#")[2]
    assert address == "layer=1&head=1&token=3&words=1&text=1&sort=entropy&method=rollout"
    page.refresh()
    assert texts(page, "main") == seen == texts(show(view, f"#{address}"), "main")
    assert state(show(view, "#layer=0&head=9&token=-1&kind=cross&sort=constructor")) == opening


def test_words_and_sorted_heads_are_as_in_python(attend, show):
    view = attend("gpt2")
    page, words = show(view, "#words=1&sort=induction&layer=0&head=1"), view.by_word().attention.map()
    assert texts(page, ".queries .token") == TEXT.split()
    assert_shows(page, ".queries .token", words.select(0, 1)[-1], owners=view.attention.map().keys.words()[1])
    order = view.attention.map().scores["induction"].flatten().argsort(descending=True).tolist()
    assert texts(page, ".overview b") == [f"{place // 3}.{place % 3}" for place in order]
    layer, head = divmod(order[0], 3)
    assert texts(page, ".order")[0].startswith(f"{layer}.{head} means layer {layer}, head {head}.")


@pytest.mark.parametrize("key", [Keys.ENTER, Keys.SPACE], ids=["enter", "space"])
def test_a_sorted_head_that_has_the_focus_is_chosen_by_enter_or_space(attend, show, key):
    view = attend("gpt2")
    page = show(view, "#sort=induction")
    page.execute_script(
        "document.body.style.minHeight = '300vh'; document.querySelector('.queries [tabindex=\"0\"]').focus()"
    )
    press(page, Keys.TAB)
    first, scrolled = page.switch_to.active_element, page.execute_script("return scrollY")
    assert first.value_of_css_property("box-shadow") == "none"
    press(page, key)
    layer, head = divmod(int(view.attention.map().scores["induction"].argmax()), 3)
    assert state(page)[0] == f"Layer {layer}, head {head}"
    assert first.value_of_css_property("box-shadow") != "none"
    assert page.execute_script("return scrollY") == scrolled


def test_two_models_follow_one_place_in_the_text(published, attend, show, tmp_path):
    arguments = ("attend", published("gpt2"), TEXT, "--beside")
    command(*arguments, published("llama"), "-o", tmp_path / "both.html")
    page, other = show((tmp_path / "both.html").read_text(encoding="utf-8"), "#words=1"), attend("llama").by_word()
    assert texts(page, ".model") == ["gpt2", "llama"]
    choose(page, "Layer 0, head 2")
    find(page, ".queries .token")[3].click()
    assert state(page) == ["Layer 0, head 2", "“cheese” looks at"] * 2
    row = other.attention.map().select(0, 2)[other.attention.map().queries.texts.index("cheese")]
    assert_shows(
        page, ".row + .row .queries .token", row, ".row + .row", attend("llama").attention.map().keys.words()[1]
    )
    find(page, "#linked")[0].click()
    choose(page, "Layer 1, head 0", 1)
    page.refresh()
    assert texts(page, ".chosen") == ["Layer 0, head 2", "Layer 1, head 0"]
    assert "the other images" in refusal(*arguments, published("vit"), "-o", tmp_path / "a.html")
    assert "is for the page" in refusal(*arguments, published("llama"), "-o", tmp_path / "a.png")


@pytest.mark.parametrize("theme_changes", [0, 1])
def test_small_large_and_negative_weights_have_colours_of_their_own(show, theme_changes):
    row = [0.0, 0.01, 0.04, 0.85, -0.1]
    page = show(made_up(row))
    for _ in range(theme_changes):
        find(page, "#theme")[0].click()
    assert_shows(page, ".queries .token", torch.tensor(row))
    found = colours(page, ".queries .token")
    assert np.abs(found[:, None] - found).sum(-1)[np.triu_indices(5, 1)].min() > 40
    assert found[4, 0] > found[4, 2]
    assert texts(page, ".key text") == ["Signed share of the weight", "−100%", "−10%", "0%", "10%", "100%"]
    assert ranked_tokens(page, ".strongest") == [3, 4, 2, 1]


def test_what_is_left_beside_a_sink_keeps_its_precision(show):
    rest = torch.tensor([0.0, 0.5, 0.3, 0.2])
    page = show(made_up([0.9999, *(1e-4 * rest[1:]).tolist()], kind="decoder"), "#text=1")
    assert_shows(page, ".queries .token", rest)


def test_a_language_model_and_a_classifier_follow_one_word(published, show, tmp_path):
    command("attend", published("gpt2"), TEXT, "--beside", published("bert"), "--bos", "-o", tmp_path / "both.html")
    page = show((tmp_path / "both.html").read_text(encoding="utf-8"), "#words=1")
    find(page, ".queries .token")[4].click()
    assert texts(page, ".query")[1] == "“cheese” looks at"


def test_an_unknown_token_shifts_no_word_and_each_sign_is_explained(attend, show):
    text = "rain 😀 😀 😀 and, wouldn't snow"
    page = show(attend("gpt2", text).beside(attend("bert", text)), "#words=1")
    for row in (".row:first-child", ".row + .row"):
        for word in ("and", ",", "wouldn't", "snow"):
            cells = find(page, f"{row} .queries .token")
            next(cell for cell in cells if cell.text.replace("<unk>", "") == word).click()
            assert [line.replace("<unk>", "") for line in texts(page, ".query")] == [f"“{word}” looks at"] * 2
    find(page, "#words")[0].click()
    assert texts(page, "[data-model='0'] dt") == ["·", "␣"]
    assert texts(page, "[data-model='1'] dt") == ["<unk>", "[CLS]", "[SEP]"]
    pieces, names = (texts(page, f"[data-model='0'] {part}") for part in (".queries .token", ".from"))
    assert [piece == "·" for piece in pieces] == [name == "😀·" for name in names]


def test_a_sign_in_the_answer_is_explained_under_it_and_only_there(show):
    labels = Labels([Label("eats", " "), Label(UNKNOWN, " ")])
    maps = {"encoder": replace(review(2).map(), queries=labels, keys=labels)}
    page = show(AttentionView(replace(review(2), maps=maps, prediction="isst <unk>")))
    assert texts(page, ".headline dt") == texts(page, "dt") == ["<unk>"]


def test_a_word_that_the_other_model_does_not_read_is_said_to_be_missing(show):
    page = show(AttentionView(review(9)).beside(AttentionView(review(4))), "#token=2")
    find(page, ".queries .token")[7].click()
    assert texts(page, ".query") == ["“hot” looks at", "“cold” looks at"]
    assert texts(page, ".row + .row .unmatched")[0].startswith("“hot” has no counterpart here")


def test_two_models_matrices_and_heads_are_level(show):
    first = replace(review(69, layers=3), model="a long name " * 12, prediction="a long answer " * 9, cut="It is cut.")
    page = show(AttentionView(first, review(5)))
    for part in (".cells svg", ".overview"):
        left, right = boxes(page, part)
        assert left["top"] == right["top"]
        assert left["right"] < right["left"]


def test_a_classifier_gives_its_deciding_words_with_their_numbers(attend, show):
    view = attend("bert")
    page, words = show(view, "#method=rollout"), view.by_word().attention
    shares, names = words.attributions["rollout"], words.map().keys.texts
    order = (shares[1:-1].argsort(descending=True) + 1).tolist()
    assert texts(page, ".deciding bdi") == [names[place] for place in order]
    assert texts(page, ".deciding .share") == [f"{shares[place]:.1%}" for place in order]
    assert f"[CLS] and [SEP], with {shares[0] + shares[-1]:.1%}" in texts(page, ".set-aside")[0]
    assert find(page, ".attribution [aria-checked=true]") == []
    find(page, ".attribution .token")[0].send_keys(Keys.ENTER)
    rain, y = view.attention.attributions["rollout"][1:3]
    assert texts(page, ".picked, .query") == [
        f"“rainy” has {shares[1]:.1%} (rain {rain:.1%}, y {y:.1%})",
        "“rain” (position 1) looks at",
    ]


def test_a_patchs_attributions(attend, show):
    view = attend("vit", tiny.picture("red"))
    page = show(view)
    for title, method in (("Rollout", "rollout"), ("Relevance", "relevance")):
        choose(page, title)
        shares = view.attention.attributions[method][1:]
        torch.testing.assert_close(shades(page, ".attribution .patch"), shares / shares.max(), atol=0.002, rtol=0)


def covers(image, colour):
    return (np.abs(np.array(image.convert("RGB"), dtype=int) - colour).max(-1) <= 4).sum()


@pytest.fixture
def save(downloads):
    """Saves the picture, and gives its name, its pixels and the text that was drawn."""
    listen = """const serialize = XMLSerializer.prototype.serializeToString;
    XMLSerializer.prototype.serializeToString = function (svg) {
        window.drawn = svg.querySelector("main").textContent;
        return serialize.call(this, svg);
    }"""

    def saved(page):
        page.execute_script(listen)
        find(page, "#save")[0].click()
        wait_until(lambda: any(file.read_bytes().endswith(b"IEND\xaeB`\x82") for file in downloads.glob("*.png")))
        (file,) = downloads.glob("*.png")
        with Image.open(file) as image:
            assert image.convert("RGBA").getchannel("A").getextrema() == (255, 255)
            pixels = image.convert("RGB")
        file.unlink()
        return file.name, pixels, page.execute_script("return drawn")

    return saved


def test_a_saved_picture_is_the_chosen_view_on_white(show, save):
    view = AttentionView(replace(review(5), cut="The input is cut.", prediction="negative \x0b<b>"))
    page = show(view, "#head=3&token=2&method=rollout")
    row, decided = colours(page, ".queries .token"), colours(page, ".attribution .token")
    find(page, "#theme")[0].click()
    name, image, text = save(page)
    assert name == "reviews_encoder_layer-0-head-3_cold-2_rollout.png"
    for line in ("negative", "The input is cut.", "Rollout follows", *texts(page, ".query, .chosen, .picked, .share")):
        assert line in text
    assert min(covers(image, colour) for colour in [*row, *decided]) > 2000  # More than the keys have.
    assert covers(image, [255] * 3) > 0.7 * image.width * image.height


def test_a_saved_picture_marks_the_chosen_patch(attend, show, save):
    view, ring = attend("vit", tiny.picture("red")), [255, 47, 185]
    page = show(view, "#text=1")
    assert covers(save(page)[1], ring) == 0
    find(page, ".attribution .patch")[5].click()
    name, image, text = save(page)
    assert name == "vit_encoder_layer-1-mean-of-heads_patch-1-2_rest_relevance.png"
    assert covers(image, ring) > 5000
    assert covers(image, view.attention.pixels[:, 0, 0]) > 2000
    assert texts(page, ".omitted")[0].startswith("Left out: [CLS], with")
    assert texts(page, ".omitted")[0] in text


def printed(page, folder):
    """Gives the picture and the text of each sheet."""
    pdf = folder / "printed.pdf"
    pdf.write_bytes(base64.b64decode(page.print_page()))
    subprocess.run(["pdftoppm", "-png", "-r", "96", pdf, folder / "sheet"], check=True)
    text = subprocess.run(["pdftotext", pdf, "-"], check=True, capture_output=True, encoding="utf-8").stdout
    sheets = []
    for file in sorted(folder.glob("sheet-*.png")):
        with Image.open(file) as image:
            sheets.append(image.convert("RGB"))
    return sheets, text.split("\f")[:-1]


@needs_poppler
def test_a_printed_translation_names_its_kind_of_attention(attend, show, tmp_path):
    page = show(attend("t5", "one two three", target="eins zwei drei"))
    for kind, name in {"Cross-attention": "Cross-attention", "Decoder": "Decoder self-attention"}.items():
        choose(page, kind)
        (text,) = printed(page, tmp_path)[1]
        assert name in text
        assert "Encoder" not in text


@needs_poppler
@pytest.mark.parametrize(("tokens", "layers", "models"), [(24, 6, 1), (69, 2, 1), (5, 12, 2), (200, 1, 1)])
def test_no_printed_sheet_is_nearly_empty(show, tmp_path, tokens, layers, models):
    page = show(AttentionView(*[review(tokens, layers)] * models))
    before = boxes(page, "main, .cells svg")
    sheets, text = printed(page, tmp_path)
    for sheet in sheets:
        inked = np.flatnonzero((np.array(sheet) < 250).any((1, 2)))
        assert np.ptp(inked) > 0.25 * sheet.height
    assert "negative" in text[0]
    assert "Every token" in text[-1]
    assert boxes(page, "main, .cells svg") == before


@needs_poppler
def test_printing_from_the_dark_theme_keeps_the_shading_for_white_paper(show, tmp_path):
    view = made_up([0.0, 0.3, 0.7])
    words = Labels([Label("wide" * 9, " ")] * 3)
    maps = {"encoder": replace(view.attention.map(), queries=words, keys=words)}
    page = show(replace(view, attention=replace(view.attention, maps=maps)))
    shading = colours(page, ".queries .token")
    find(page, "#theme")[0].click()
    (image,), _ = printed(page, tmp_path)
    assert min(covers(image, colour) for colour in shading[1:]) > 3500  # More than the matrix and the key have.
    assert covers(image, [255] * 3) > 0.7 * image.width * image.height


def narrow(show, view, width):
    """Opens the view in a frame, since a browser's window cannot be made so narrow."""
    page = show(view._repr_html_().replace("width: 100%", f"width: {width}px", 1))
    page.switch_to.frame(0)
    # A sandboxed frame can load before it has its size. It then draws again, before its next paint.
    page.execute_async_script("""
        const [width, done] = arguments;
        (function wait() { requestAnimationFrame(innerWidth === width ? () => setTimeout(done) : wait); })();
    """, width)  # fmt: skip
    return page


@pytest.mark.parametrize("width", [375, 1200])
def test_the_answer_comes_first_and_a_long_input_stays_readable(show, width):
    attention = review(69)
    page = narrow(show, AttentionView(attention), width)
    assert max(box["bottom"] for box in boxes(page, "h1, .deciding li")) < 667  # The height of a small phone.
    assert texts(page, ".deciding bdi")[:2] == ["disappointment", "incomprehensibility"]
    cut = "return [...document.querySelectorAll('.name')].filter((e) => e.scrollWidth > e.clientWidth).length"
    assert page.execute_script(cut) == 0
    assert page.execute_script("return document.querySelector('.cells svg').getScreenCTM().a") == pytest.approx(1)
    names = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
    assert page.execute_script(names, ".matrix .from") == attention.map().queries.texts
    columns = [box["left"] for box in boxes(page, ".matrix .to")]
    assert np.diff(columns).min() > 11.9
    assert texts(page, ".strongest bdi")[0] in page.execute_script(names, ".matrix .to")
    page.switch_to.default_content()


def test_where_not_all_columns_can_be_named_none_is_that_has_next_to_no_weight(show):
    row = [0.0001] * 69
    row[5], row[40] = 0.9, 0.0933
    page = narrow(show, made_up(row), 375)
    first, second = (box["left"] for box in boxes(page, ".matrix .to"))
    assert second - first == pytest.approx(35 / 69 * boxes(page, ".cells image")[0]["width"], abs=1)
    page.switch_to.default_content()


def test_a_click_on_the_matrix_chooses_its_row(show):
    page = show(AttentionView(review(5)))
    find(page, ".cells image")[0].click()
    assert texts(page, ".query, .matrix .marked") == ["“cold” looks at", "cold"]


@pytest.mark.parametrize("width", [375, 500])
def test_a_narrow_window_holds_everything(show, width):
    page = narrow(show, AttentionView(sized(90, layers=2)), width)
    script = """return [...document.querySelectorAll('body *:not(svg *)')].filter((each) => {
        const box = each.getBoundingClientRect(), scrolls = /auto|scroll/.test(getComputedStyle(each).overflow);
        return box.left < 0 || box.right > document.documentElement.clientWidth || scrolls;
    }).map((each) => each.className)"""
    assert page.execute_script(script) == []
    choose(page, "Layer 0, head 11")
    assert state(page)[0] == "Layer 0, head 11"
    page.switch_to.default_content()


def test_markup_stays_text_and_a_cut_is_told(attend, show):
    view = attend("gpt2", f"{'rain ' * 50}{MARKUP}")
    page = show(replace(view, attention=replace(view.attention, prediction=MARKUP, model=MARKUP)))
    assert texts(page, ".model, h1, .cut") == [MARKUP, MARKUP, "The input is cut: the model reads its last 48 tokens."]
    assert texts(page, ".queries")[0].replace("␣", "").endswith(MARKUP)
    assert (page.title, find(page, "img")) == (f"{MARKUP} · {MARKUP} · Triptych", [])


def test_it_follows_the_systems_theme_until_told_otherwise(attend, show):
    def is_dark():
        return (
            int(find(page, "body")[0].value_of_css_property("background-color").partition("(")[2].split(",")[0]) < 128
        )

    page = show(attend("bert-mlm", "rain"))
    for theme in ("dark", "light") if page.name != "firefox" else ():
        features = [{"name": "prefers-color-scheme", "value": theme}]
        page.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        assert is_dark() == (theme == "dark")
    page.refresh()
    find(page, "#theme")[0].click()
    assert is_dark()


def sized(tokens, layers=12):
    labels = Labels([Label("word", " ")] * tokens)
    weights = torch.rand(layers, 12, tokens, tokens).softmax(-1)
    return Attention("documents", "", {"encoder": AttentionMap(weights, list(range(layers)), labels, labels)}, {}, {})


def test_the_sizes_of_bert_base_and_vit_base_fit_and_more_is_refused():
    assert len(page_html(sized(128))) < len(page_html(sized(197))) < 10_000_000
    with pytest.raises(triptych.InputError, match="keep at most 8 of the layers, as in --layers 0-7"):
        page_html(sized(256))
    with pytest.raises(triptych.InputError, match="shorten the input"):
        page_html(sized(800, layers=1))
