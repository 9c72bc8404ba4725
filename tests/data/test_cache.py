"""What finding prepared data costs, and preparing it in shards."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest import mock

import loky
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.support import tiny
from tests.support.commands import HUNG, ROOT, finish, free_port, triptych
from tests.support.reading import documents, images
from triptych import InputError
from triptych.data import cache
from triptych.data.files import arrow
from triptych.tasks.images import pixels
from triptych.tasks.images.config import Augmentation

SHARD = 256
"""A shard holds this many images."""


@pytest.fixture(autouse=True)
def prepared(tmp_path, monkeypatch):
    """The entries of a cache of the test's own. Shards are made in this process."""
    monkeypatch.setenv("TRIPTYCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    return tmp_path / "cache" / "prepared"


def content(data):
    examples = {split: list(data.examples(rows)) for split, rows in data.corpus.splits.items()}
    return data.summary, {
        split: [(e.place, e.input.tobytes(), e.target) for e in examples[split]] for split in examples
    }


def counting_decodes():
    return mock.patch.object(pixels, "load_pixels", wraps=pixels.load_pixels)


@pytest.mark.slow
def test_several_processes_prepare_what_one_does(tmp_path, prepared):
    folder = tiny.write_images(tmp_path / "photos", SHARD)
    (folder / "green" / "3.png").write_bytes(b"not an image")
    alone = content(images(folder, skip_bad=True))
    expected = {str(file): pixels.load_pixels(file, 8, 3).tobytes() for file in folder.glob("*/[!3].png")}
    assert expected.items() < {place: given for split in alone[1].values() for place, given, _ in split}.items()
    shutil.rmtree(prepared)
    with mock.patch.object(loky, "cpu_count", return_value=2), counting_decodes() as decode:
        assert content(images(folder, skip_bad=True)) == alone
    decode.assert_not_called()


def test_a_pools_worker_prepares_images_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 2)
    monkeypatch.setattr("multiprocessing.current_process", lambda: SimpleNamespace(daemon=True, name="worker"))
    with counting_decodes() as decode:
        images(tiny.write_images(tmp_path / "photos", 90)).prepare_data()
    assert decode.call_count >= 270 > SHARD


def test_after_a_bad_image_is_mended_only_changed_damaged_and_missing_shards_are_made(tmp_path, prepared):
    folder = tiny.write_images(tmp_path / "photos", SHARD)
    (folder / "red" / "1.png").write_bytes(b"not an image")  # In the last of three shards.
    with pytest.raises(InputError, match=r"1\.png: it is not an image"):
        images(folder).prepare_data()
    tiny.picture("red", 1).save(folder / "red" / "1.png")
    green = pixels.load_pixels(folder / "green" / "0.png", 8, 3).tobytes()
    (shard,) = [file for file in prepared.glob("*.partial/shards/*") if green in file.read_bytes()]
    os.truncate(shard, 100)
    with counting_decodes() as decode:
        resumed = content(images(folder))
    assert decode.call_count == 2 * SHARD
    assert len(list(prepared.glob("*/shards/*"))) == 3
    assert not list(prepared.glob("*.partial"))
    shutil.rmtree(prepared)
    assert content(images(folder)) == resumed


def failing_to_open(file, number, after=0):
    """Pillow fails on one file with this error, once it has opened it `after` times."""
    real, calls = Image.open, Counter()

    def opened(source, **options):
        calls[source] += 1
        if source == file and calls[source] > after:
            raise OSError(number, os.strerror(number))
        return real(source, **options)

    return mock.patch.object(Image, "open", opened)


@pytest.mark.parametrize("after", [0, 1], ids=["measuring", "decoding"])
def test_a_failure_of_the_file_system_is_neither_skipped_nor_remembered(tmp_path, after):
    file = (folder := tiny.write_images(tmp_path / "photos", 6)) / "red" / "1.png"
    with failing_to_open(file, errno.ESTALE, after), pytest.raises(InputError, match=r"1\.png.*command again"):
        images(folder, skip_bad=True).prepare_data()
    assert sum(images(folder, skip_bad=True).summary["splits"].values()) == 18


def test_a_bad_image_is_tried_again_though_its_file_is_unchanged(tmp_path):
    folder = tiny.write_images(tmp_path / "photos", 6)
    for file in folder.glob("*/*"):
        tiny.picture(file.parent.name, int(file.stem)).convert("L").save(file)
    tiny.picture("red").save(only_coloured := folder / "red" / "1.png")
    with failing_to_open(only_coloured, errno.EACCES), pytest.raises(InputError, match="Permission denied"):
        images(folder).prepare_data()
    assert images(folder).summary["channels"] == 3
    with failing_to_open(only_coloured, errno.EACCES, 1), pytest.raises(InputError, match="Permission denied"):
        images(folder, image_size=4).prepare_data()
    assert sum(images(folder, image_size=4).summary["splits"].values()) == 18
    with failing_to_open(only_coloured, errno.EACCES):
        assert images(folder, skip_bad=True).summary["skipped"] == 1


def with_card(table):
    (table.parent / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files: {table.name}\n---\n")
    return table.parent


def test_a_folder_in_the_hubs_layout_is_read_as_it_is_now(tmp_path):
    def written(version, count):
        return with_card(tiny.write_table(tmp_path / version / "tickets" / "train.csv", tiny.documents()[:count]))

    for version, count in [("v1", 40), ("v2", 30), ("v1", 35)]:
        data = documents(folder := written(version, count))
        assert sum(data.summary["splits"].values()) == count
    (folder / "notes.log").write_text("not among the data")
    assert documents(folder).folder == data.folder


def write_parquet(path, files, held):
    """The first `held` images are in the table, and the others are named by it."""
    cells = [{"bytes": file.read_bytes() if n < held else None, "path": str(file)} for n, file in enumerate(files)]
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"image": cells, "label": [file.parent.name for file in files]}), path)
    return path


@pytest.mark.parametrize("layout", ["mixed", "hub mixed", "hub paths"])
def test_a_replaced_image_is_noticed_wherever_a_table_names_it(tmp_path, layout):
    files = sorted(tiny.write_images(tmp_path / "photos", 6).glob("*/*"))
    if layout == "hub paths":
        path = tiny.write_table(tmp_path / "set" / "a.csv", [(f, f.parent.name) for f in files], ["image", "label"])
    else:
        path = write_parquet(tmp_path / "set" / "a.parquet", files, held=1)
    path = with_card(path) if "hub" in layout else path
    before = images(path).summary["fingerprint"]
    tiny.picture("red", 99).save(files[-1])
    assert images(path).summary["fingerprint"] != before


def test_a_table_that_holds_its_images_is_not_read_again_until_it_changes(tmp_path):
    files = sorted(tiny.write_images(tmp_path / "photos", 6).glob("*/*"))
    first = images(path := write_parquet(tmp_path / "a.parquet", files, held=18)).folder
    with mock.patch.object(arrow, "Row", side_effect=AssertionError):
        assert images(path).folder == first
    assert files[-1] in images(write_parquet(path, files, held=17)).reader().files()


def test_the_fingerprint_covers_all_that_training_crops_from(tmp_path):
    def fingerprint(margin, **saving):
        for file in folder.glob("*/*/*"):
            image = tiny.picture(file.parent.name, int(file.stem), (40, 8))
            image.paste(margin, (0, 0, 4, 8))
            image.save(file, **saving)
        data = images(folder, image_size=8, center_crop=1.0, augmentation=Augmentation(crop_scale=0.1))
        return data.summary["fingerprint"]

    folder = tmp_path / "photos"
    for number, split in enumerate(["train", "validation", "test"]):
        tiny.write_images(folder / split, 2, 2 * number)
    black, white = fingerprint("black"), fingerprint("white")
    assert [part for part in black if black[part] != white[part]] == ["originals"]
    assert fingerprint("black", compress_level=0) == black


@pytest.mark.slow
def test_a_large_entry_is_read_only_where_it_has_been_touched():
    def build(folder):
        (folder / "a").write_text("whole")
        with (folder / "large").open("wb") as file:
            file.truncate(1 << 30)

    file = cache.cached_folder("key", build) / "a"
    sealed, later = file.stat().st_mtime_ns, time.time_ns() + 9 * 10**9
    for text, modified, is_intact in [("whole", later, True), ("wrong", sealed, True), ("wrong", later, False)]:
        file.write_text(text)
        os.utime(file, ns=(modified, modified))
        assert bool(cache.intact_folder("key")) == is_intact


def test_a_link_that_points_elsewhere_makes_a_new_entry(tmp_path):
    folder, others = tiny.write_images(tmp_path / "photos", 6), tiny.write_images(tmp_path / "others", 2, 50) / "red"
    (link := folder / "red" / "link.png").symlink_to(others / "50.png")
    before = images(folder).summary["fingerprint"]
    link.unlink()
    link.symlink_to(others / "51.png")
    assert images(folder).summary["fingerprint"] != before


@pytest.mark.slow
def test_ranks_that_find_different_examples_are_refused(configs, tmp_path):
    """Each node has its own copy of the table, under one relative path."""
    for rank in range(2):
        tiny.write_table(tmp_path / str(rank) / "texts.csv", tiny.documents()[rank:])
    command = [sys.executable, "-m", "triptych", "train", "-c", configs["documents"], "--data.path=texts.csv"]
    command += ["--trainer.num_nodes=2", "--trainer.devices=1", "--run_dir", tmp_path / "run"]
    cluster = os.environ | {
        "PYTHONPATH": str(ROOT / "src"),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    nodes = [subprocess.Popen(command, cwd=tmp_path / n, env=cluster | {"NODE_RANK": n}, **pipes) for n in "01"]
    first, second = (finish(node, check=False) for node in nodes)
    assert first.code
    assert "The data differs from rank 0's" in second.error


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("layout", ["folders", "table"])
def test_a_cache_hit_stats_each_image_once(configs, tmp_path, layout):
    files = sorted((folder := tiny.write_images(tmp_path / "photos", 6)).glob("*/*"))
    if layout == "table":
        rows = [(file.relative_to(folder), file.parent.name) for file in files]
        tiny.write_table(folder / "labels.csv", rows, ["path", "label"])
    flags = ["-c", configs["images"], "--data.path", folder]
    triptych("data", *flags)
    flags += ["--trainer.max_steps=1", "--run_dir", tmp_path / "run"]
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=%%stat,access,openat,/readlink", "-o", tmp_path / "calls"]
    subprocess.run([*strace, sys.executable, "-m", "src.train", *flags], cwd=ROOT, check=True, timeout=HUNG)
    calls = Counter(re.findall(rf'"({re.escape(str(folder))}/\w+/\d+\.png)"', (tmp_path / "calls").read_text()))
    assert calls == dict.fromkeys(map(str, files), 1)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize("how", ["Ctrl-C", "kill"])
def test_an_interrupted_preparation_continues_to_the_same_result(configs, tmp_path, prepared, monkeypatch, how):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "2")
    folder = tiny.write_images(tmp_path / "photos", 1000)
    flags = ["data", "--json", "-c", configs["images"], "--data.path", folder, "--data.image_size=64"]
    command = [sys.executable, "-m", "src", *flags]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores Ctrl-C.
    process = subprocess.Popen(
        command, cwd=ROOT, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=heed
    )
    while process.poll() is None and not list(prepared.glob("*.partial/receipts/*.json"))[13:]:  # Twelve measure.
        time.sleep(0.005)
    os.killpg(process.pid, signal.SIGINT) if how == "Ctrl-C" else process.kill()
    assert "Traceback" not in process.communicate(timeout=HUNG)[1]  # It returns once the workers have ended too.
    assert process.returncode
    resumed = triptych(*flags)
    assert int(re.search(r"Kept (\d+) shards", resumed.err)[1]) >= 14
    shutil.rmtree(prepared)
    assert triptych(*flags).objects == resumed.objects


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_scaling_benchmark_counts_what_it_prepared():
    command = [sys.executable, "-m", "benchmarks.data_scaling", "--documents=300", "--images=120", "--text=1"]
    table = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True, timeout=HUNG).stdout
    assert re.findall(r"^\| (\d+) (\w+).* s, [1-9][\d,]* MB", table, re.MULTILINE) == [
        ("300", "documents"),
        ("120", "images"),
        ("1", "MB"),
    ]
