import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image

from tests.support import tiny
from tests.support.commands import refusal, triptych
from triptych import attend, load
from triptych.views.canvas import as_bytes


@pytest.mark.parametrize("task", tiny.TASKS)
@pytest.mark.slow
def test_every_task_gives_a_page_and_pictures(trained, tmp_path, task):
    given = tmp_path / ("photo.png" if task == "images" else "text.txt")
    tiny.picture("red").save(given) if task == "images" else given.write_text("one two $\\frac{ three$\r\n", "utf-16")
    outputs = [tmp_path / name for name in ("view.html", "view.PNG", "view.svg")]
    assert triptych("attend", trained(task), given, *(f"--output={path}" for path in outputs)).out.split() == list(
        map(str, outputs)
    )
    assert outputs[0].read_text(encoding="utf-8").startswith("<!doctype html>")
    assert np.asarray(Image.open(outputs[1])).std() > 10
    assert "<svg" in outputs[2].read_text(encoding="utf-8")
    triptych("attend", trained(task), given, "-o", outputs[1], "--figure", "grid", "--layers", "0", "--words")


def test_a_text_reads_the_same_from_an_argument_a_file_and_standard_input(published, tmp_path):
    (tmp_path / "text.txt").write_text("rain and café\n", "utf-8-sig", newline="\r\n")
    for number, given in enumerate(["rain and café", tmp_path / "text.txt", "-"]):
        triptych("attend", published("gpt2"), given, "-o", tmp_path / f"{number}.html", stdin="rain and café\n")
    assert len({file.read_bytes() for file in tmp_path.glob("*.html")}) == 1


def test_a_heatmap_holds_the_chosen_heads_weights_and_a_dollar_stays_one(published):
    view = attend(load(published("gpt2")), "$a_$ rain").by_word()
    figure = view.heatmap(layer=1, head=2)
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), view.weights()[1, 2])
    for drawn in (figure, view.attributions()):
        texts = [text for text in drawn.findobj(Text) if "$" in text.get_text()]
        assert texts
        assert not any(text.get_parse_math() for text in texts)
        assert as_bytes(drawn).startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rain -o a.pdf", "must end in one of"),
        ("rain -o missing/a.png", "a folder that exists"),
        ("reveiw.txt -o a.png", "reveiw.txt is not a file"),
        ("- -o a.png", "The text is empty"),
        ("rain -o a.png --layers 2", "There is no layer 2"),
        ("rain -o a.png --layers first", "--layers takes numbers"),
        ("rain -o a.png --head 3", "There is no head 3"),
        ("rain -o a.png --kind cross", "no cross attention"),
        ("rain -o a.html --head 1", "--head is for a picture"),
        ("rain -o a.png --prefix Say", "prefix does not apply"),
        ("rain -o a.png --target Regen", "target does not apply"),
    ],
)
def test_bad_input_is_one_line_and_no_file(published, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal("attend", published("bert"), *arguments.split())
    assert not list(tmp_path.iterdir())


def test_the_input_is_never_overwritten(published, tmp_path):
    tiny.picture("red").save(photo := tmp_path / "photo.png")
    assert "is also the input" in refusal("attend", published("vit"), photo, "-o", photo)


def test_an_option_that_the_input_has_no_use_for_is_warned_of(published, tmp_path):
    tiny.picture("red").save(photo := tmp_path / "photo.png")
    said = triptych("attend", published("vit"), photo, "-o", tmp_path / "a.html", "--words", "--encoding=utf-8").err
    assert "--words has no effect" in said
    assert "--encoding has no effect" in said
