import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests

from tests.support import tiny
from tests.support.reading import content, language, translation
from triptych import InputError
from triptych.tasks.language_model import reader as shakespeare
from triptych.tasks.translation import reader as multi30k

PAIRS = tiny.pairs(40)
PUBLISHED = {"train": PAIRS[:25], "val": PAIRS[25:32], "test_2016_flickr": PAIRS[32:]}


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder with the makers' file names, behind a local server."""
    (folder := tmp_path / "served").mkdir()
    for name, pairs in PUBLISHED.items():
        for side, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
            (folder / f"{name}.lc.norm.tok.{side}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    monkeypatch.setenv("TRIPTYCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local, get = f"http://127.0.0.1:{server.server_port}", requests.get
        monkeypatch.setattr(requests, "get", lambda address, **more: get(f"{local}/{address.split('/')[-1]}", **more))
        yield folder
        server.shutdown()


def test_multi30k_by_name_keeps_its_makers_splits_and_is_downloaded_once(served):
    data = translation(multi30k.MULTI30K)
    for split, pairs in zip(("train", "validation", "test"), PUBLISHED.values(), strict=True):
        assert content(data, split) == sorted(pairs)
    served.rename(served.with_name("gone"))
    assert translation(multi30k.MULTI30K).folder == data.folder


def test_a_failed_download_names_the_way_out_and_can_be_repeated(served):
    aside = (served / "val.lc.norm.tok.de").rename(served / "aside")
    with pytest.raises(InputError, match=r"cannot be downloaded \(404 .*--data.path"):
        _ = translation(multi30k.MULTI30K).summary
    aside.rename(served / "val.lc.norm.tok.de")
    assert content(translation(multi30k.MULTI30K)) == sorted(PAIRS)


def test_shakespeare_by_name_is_cut_where_nanogpt_cuts_it(served):
    text = tiny.counting(60_000)[:1_115_394]
    (served / "input.txt").write_text(text, encoding="utf-8")
    reader = language(shakespeare.SHAKESPEARE).reader()
    found = {split: "".join(example.input for example in examples) for split, examples in reader.splits()}
    cut = int(0.9 * len(text))
    assert found == {"train": text[:cut].strip(), "test": text[cut:].strip()}
