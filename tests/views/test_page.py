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
from triptych.models.subjects import Label, Labels
from triptych.views.page import page_html
from triptych.views.view import AttentionView

MARKUP = "</script></title><img src=a.png> <!-- $data"
TEXT = "rainy bread and cheese and rain"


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


def state(page):
    return texts(page, ".chosen, .query")


def styles(page, selector, name):
    script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.style.getPropertyValue(arguments[1]))"
    return page.execute_script(script, selector, name)


def shades(page, selector):
    return torch.tensor(list(map(float, styles(page, selector, "--shade"))))


def colours(page, selector, name="background-color"):
    return np.array([re.findall(r"\d+", colour)[:3] for colour in styles(page, selector, name)], dtype=int)


def assert_shows(page, selector, weights, panel="article", owners=None):
    """The list starts with the largest weight and its position, and the shades follow the key's scale."""
    place, share = (texts(page, f"{panel} .strongest .{part}")[0] for part in ("place", "share"))
    place = owners[int(place)] if owners else place
    assert float(weights[int(place)].abs()) == pytest.approx(float(weights.abs().max()), abs=0.01)
    assert float(share.replace("−", "-")[:-1]) / 100 == pytest.approx(float(weights[int(place)]), abs=0.01)
    expected = weights.sign() * (50 * weights.abs()).log1p() / np.log(51)
    torch.testing.assert_close(shades(page, selector), expected, atol=0.03, rtol=0)


def made_up(*rows, kind="encoder"):
    """One head, whose every token has the first row's weights unless it has its own."""
    weights = torch.tensor([*rows, *rows[:1] * (len(rows[0]) - len(rows))])
    labels = Labels([Label(".", " ")] * len(weights))
    return AttentionView(
        Attention("documents", "", {kind: AttentionMap(weights[None, None], [0], labels, labels)}, {}, {})
    )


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
    assert (texts(page, ".matrix .row"), texts(page, ".matrix .column")) == (cross.queries.texts, cross.keys.texts)
    choose(page, "Encoder")
    choose(page, "Layer 1, head 0")
    assert_shows(page, ".queries .token", encoder.select(1, 0)[0])
    assert not find(page, ".keys")[0].is_displayed()
    choose(page, "Cross-attention")
    assert state(page) == ["Layer 0, head 2", "“zwei” (1) looks at"]


@pytest.mark.parametrize(("name", "cell", "chosen"), [("bert", ".token", "“and” (4)"), ("vit", ".patch", "patch 1,1")])
def test_a_clicked_token_stays_chosen_while_the_mouse_travels_to_another_head(attend, show, name, cell, chosen):
    view = attend(name, tiny.picture("red") if name == "vit" else TEXT)
    page = show(view)
    cells, (head,) = find(page, f".queries {cell}"), find(page, '[title="Layer 0, head 1"]')
    travel(page, cells[4], click=True)
    travel(page, cells[4], cells[3])
    assert chosen not in state(page)[1]
    travel(page, cells[3], head, click=True)
    assert state(page) == ["Layer 0, head 1", f"{chosen} looks at"]
    assert_shows(page, ".queries [role=radio]", view.weights()[0, 1, 4 + (name == "vit")])


def test_the_keyboard_moves_by_layer_and_keeps_the_token(attend, show):
    page = show(attend("vit", tiny.picture("red")))
    assert len(find(page, "article [role=radio][tabindex='0']")) == 2
    find(page, ".overview [aria-checked=true]")[0].send_keys(Keys.ARROW_LEFT, Keys.ARROW_UP, Keys.ARROW_UP)
    assert state(page)[0] == "Layer 0, head 2"
    press(page, Keys.TAB, Keys.ARROW_RIGHT * 2, Keys.ARROW_DOWN)
    ActionChains(page).key_down(Keys.SHIFT).send_keys(Keys.TAB).key_up(Keys.SHIFT).perform()
    press(page, Keys.ARROW_DOWN)
    assert state(page) == ["Layer 1, head 2", "patch 1,1 looks at"]
    press(page, Keys.TAB, Keys.ARROW_RIGHT)
    assert state(page) == ["Layer 1, head 2", "patch 1,2 looks at"]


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


def test_two_models_follow_one_place_in_the_text(published, attend, show, tmp_path):
    arguments = ("attend", published("gpt2"), TEXT, "--beside")
    command(*arguments, published("llama"), "-o", tmp_path / "both.html")
    page, other = show((tmp_path / "both.html").read_text(encoding="utf-8"), "#words=1"), attend("llama").by_word()
    assert texts(page, ".model") == ["gpt2", "llama"]
    choose(page, "Layer 0, head 2")
    find(page, ".queries .token")[3].click()
    assert [line.partition(" (")[0] for line in state(page)] == ["Layer 0, head 2", "“cheese”"] * 2
    row = other.attention.map().select(0, 2)[other.attention.map().queries.texts.index("cheese")]
    assert_shows(
        page,
        "article + article .queries .token",
        row,
        "article + article",
        attend("llama").attention.map().keys.words()[1],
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
    assert texts(page, ".strongest .place") == ["3", "4", "2", "1"]


def test_what_is_left_beside_a_sink_keeps_its_precision(show):
    rest = torch.tensor([0.0, 0.5, 0.3, 0.2])
    page = show(made_up([0.9999, *(1e-4 * rest[1:]).tolist()], kind="decoder"), "#text=1")
    assert_shows(page, ".queries .token", rest)


def test_a_language_model_and_a_classifier_follow_one_word(published, show, tmp_path):
    command("attend", published("gpt2"), TEXT, "--beside", published("bert"), "--bos", "-o", tmp_path / "both.html")
    page = show((tmp_path / "both.html").read_text(encoding="utf-8"), "#words=1")
    find(page, ".queries .token")[4].click()
    assert texts(page, ".query")[1] == "“cheese” (5) looks at"


def test_a_patchs_attributions(attend, show):
    view = attend("vit", tiny.picture("red"))
    page = show(view)
    for title, method in (("Rollout", "rollout"), ("Relevance", "relevance")):
        choose(page, title)
        shares = view.attention.attributions[method][1:]
        torch.testing.assert_close(shades(page, ".attribution .patch"), shares / shares.max(), atol=0.002, rtol=0)


def covers(image, colour):
    return (np.abs(np.array(image.convert("RGB"), dtype=int) - colour).max(-1) <= 4).sum()


@pytest.mark.parametrize("name", ["made up", "vit"])
def test_a_saved_picture_holds_the_shading(attend, show, downloads, name):
    page = show(attend("vit", tiny.picture("red")) if name == "vit" else made_up([0.0, 0.3, 0.7]))
    shading, saved = colours(page, ".queries [role=radio]"), downloads / "attention.png"
    find(page, "#save")[0].click()
    wait_until(lambda: saved.exists() and saved.read_bytes().endswith(b"IEND\xaeB`\x82"))
    with Image.open(saved) as image:
        if name == "vit":
            assert np.ptp(np.array(image.convert("RGB"), dtype=int), axis=-1).astype(bool).mean() > 0.4
        else:
            assert min(covers(image, colour) for colour in shading[1:]) > 4000
    saved.unlink()


@pytest.mark.skipif(not shutil.which("pdftoppm"), reason="needs pdftoppm: on Debian, install poppler-utils")
def test_printing_from_the_dark_theme_keeps_the_shading_for_white_paper(show, tmp_path):
    view = made_up([0.0, 0.3, 0.7])
    words = Labels([Label("wide" * 9, " ")] * 3)
    maps = {"encoder": replace(view.attention.map(), queries=words, keys=words)}
    page = show(replace(view, attention=replace(view.attention, maps=maps)))
    shading = colours(page, ".queries .token")
    find(page, "#theme")[0].click()
    (tmp_path / "a.pdf").write_bytes(base64.b64decode(page.print_page()))
    subprocess.run(["pdftoppm", "-png", "-r", "96", "-singlefile", tmp_path / "a.pdf", tmp_path / "a"], check=True)
    with Image.open(tmp_path / "a.png") as image:
        assert min(covers(image, colour) for colour in shading[1:]) > 3500  # More than the matrix and the key have.
        assert covers(image, [255] * 3) > 0.7 * image.width * image.height


@pytest.mark.parametrize("width", [375, 500])
def test_a_narrow_window_holds_everything(show, width):
    """In a frame, since a browser's window cannot be made so narrow."""
    frame = AttentionView(sized(90, layers=2))._repr_html_().replace("width: 100%", f"width: {width}px", 1)
    page = show(frame)
    page.switch_to.frame(0)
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
