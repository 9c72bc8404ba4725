import bz2
import gzip
import io
import lzma
import shutil
import tarfile
import zipfile

import pyarrow as pa
import pytest

from tests.support import tiny
from tests.support.commands import refusal, triptych
from tests.support.reading import content, documents, images, language, translation
from triptych import InputError
from triptych.data.files import archives

ROWS = tiny.documents(30)
COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def pack(folder, suffix, inside="."):
    archive = folder.with_name(f"{folder.name}.{suffix}")
    if suffix == "zip":
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
            for file in folder.rglob("*"):
                zipped.write(file, f"{inside}/{file.relative_to(folder)}")
        return archive
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        tar.add(folder, inside)
    archive.write_bytes(COMPRESS.get(suffix.removeprefix("tar.").replace("tgz", "gz"), bytes)(packed.getvalue()))
    return archive


def tar_of(path, *members):
    with tarfile.open(path, "w") as tar:
        for details in members:
            member = tarfile.TarInfo()
            for name, value in details.items():
                setattr(member, name, value)
            tar.addfile(member, io.BytesIO(b"x" * member.size))
    return path


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_compressed_table_reads_as_the_plain_one_and_a_cut_one_is_named(tmp_path, suffix):
    plain = tiny.write_table(tmp_path / "a.csv", ROWS)
    (packed := tmp_path / f"a.csv.{suffix}").write_bytes(COMPRESS[suffix](plain.read_bytes()))
    assert documents(packed).summary["fingerprint"] == documents(plain).summary["fingerprint"]
    packed.write_bytes(packed.read_bytes()[:-30])
    with pytest.raises(InputError, match="is not a whole"):
        documents(packed).prepare_data()


@pytest.mark.parametrize("inside", [".", "outer/inner"])
@pytest.mark.parametrize("suffix", ["zip", "tar", "tgz", "tar.bz2", "tar.xz", "tar.zst"])
def test_an_archive_reads_as_its_folder_does(tmp_path, suffix, inside):
    tiny.write_table(tmp_path / "set" / "train.csv", ROWS[:21])
    tiny.write_table(tmp_path / "set" / "test.csv", ROWS[21:])
    (tmp_path / "set" / "README.md").write_text("About it.")
    data = documents(pack(tmp_path / "set", suffix, inside))
    assert data.summary["fingerprint"] == documents(tmp_path / "set").summary["fingerprint"]
    assert (data.summary["layout"][0], data.summary["passed_over"]) == ("an archive", 1)
    assert {path.name for path in tmp_path.iterdir()} == {"set", f"set.{suffix}"}


def test_every_task_reads_one(tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    for side, lines in zip(("en", "de"), zip(*tiny.pairs(30), strict=True), strict=True):
        (corpus / f"train.{side}").write_text("\n".join(lines), encoding="utf-8")
    (text := tmp_path / "text").mkdir()
    (text / "text8").write_text(tiny.counting(), encoding="utf-8")
    for read, folder in [(images, tiny.write_images(tmp_path / "photos", 6)), (translation, corpus), (language, text)]:
        assert read(pack(folder, "zip")).summary["fingerprint"] == read(folder).summary["fingerprint"]


@pytest.mark.parametrize("is_packed_again", [False, True])
def test_an_archive_for_each_split(tmp_path, is_packed_again):
    for split, rows in {"train": ROWS[:21], "test": ROWS[21:]}.items():
        pack(tiny.write_table(tmp_path / "set" / f"{split}.csv" / f"{split}.csv", rows).parent, "zip")
        shutil.rmtree(tmp_path / "set" / f"{split}.csv")
    data = documents(pack(tmp_path / "set", "zip") if is_packed_again else tmp_path / "set")
    assert (content(data, "test"), data.summary["passed_over"]) == (sorted(ROWS[21:]), 0)


def test_predictions_name_a_file_by_its_place_in_the_archive(trained, tmp_path):
    folder = tiny.write_images(tmp_path / "new", 1)
    found, expected = (
        triptych("predict", trained("images"), p, "--json").objects for p in (pack(folder, "zip"), folder)
    )
    assert [own.pop("path") for own in found] == [f"new.zip/{colour}/0.png" for colour in tiny.COLOURS]
    assert found == [{key: own[key] for key in ("label", "probability")} for own in expected]


@pytest.mark.parametrize(
    "member",
    [
        {"name": "../../../out.csv"},
        {"name": "TMP/out.csv"},
        {"name": "a\\..\\..\\out.csv"},
        {"name": "link", "type": tarfile.SYMTYPE, "linkname": "TMP"},
        {"name": "link", "type": tarfile.LNKTYPE, "linkname": "../out.csv"},
    ],
)
def test_nothing_is_written_outside_the_cache(tmp_path, member):
    member = {
        key: value.replace("TMP", str(tmp_path)) if isinstance(value, str) else value for key, value in member.items()
    }
    with pytest.raises(InputError, match="leads out of it"):
        archives.unpacked(tar_of(tmp_path / "a.tar", member, {"name": "link/out.csv", "size": 1}))
    assert [path.name for path in tmp_path.iterdir()] == ["a.tar"]
    assert not list(archives.unpacked_root().rglob("out.csv"))


@pytest.mark.parametrize("whole", [1536, 2300], ids=["between files", "inside a file"])
def test_a_tar_whose_tail_was_never_downloaded_is_refused(tmp_path, whole):
    path = tar_of(tmp_path / "a.tar", *({"name": str(number), "size": 1024} for number in range(30)))
    path.write_bytes(path.read_bytes()[:whole].ljust(path.stat().st_size, b"\0"))
    with pytest.raises(InputError, match="bytes are zeros, so files may be missing"):
        archives.unpacked(path)


@pytest.mark.parametrize(("size", "record"), [(9216, 10240), (8704, 10240), (1, 1 << 16)])
def test_a_tars_own_padding_is_accepted(tmp_path, size, record):
    path = tar_of(tmp_path / "a.tar", {"name": "a", "size": size})
    path.write_bytes(path.read_bytes().ljust(record, b"\0"))
    assert (archives.unpacked(path) / "a").read_bytes() == b"x" * size


def test_a_link_within_an_archive_becomes_a_copy(tmp_path):
    link = {"name": "b/y", "type": tarfile.SYMTYPE, "linkname": "../a/x"}
    copy = archives.unpacked(tar_of(tmp_path / "a.tar", {"name": "a/x", "size": 3}, link)) / "b" / "y"
    assert (copy.read_bytes(), copy.is_symlink()) == (b"xxx", False)


@pytest.mark.parametrize("suffix", ["zip", "tar.xz", "csv.gz"])
def test_what_expands_past_the_limit_is_refused_and_leaves_nothing(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(archives, "FREE_EXPANSION", 1 << 20)
    (folder := tmp_path / "set").mkdir()
    (folder / "huge.csv").write_bytes(blank := b"\n" * (3 << 20))
    (tmp_path / "set.csv.gz").write_bytes(gzip.compress(blank))
    with pytest.raises(InputError, match="expands past the limit of 1 MiB"):
        documents(tmp_path / "set.csv.gz" if suffix == "csv.gz" else pack(folder, suffix)).prepare_data()
    assert not list(archives.unpacked_root().rglob("huge.csv"))


@pytest.mark.parametrize("task", tiny.TASKS)
@pytest.mark.parametrize(
    ("name", "words"),
    [("a.7z", "unpack it yourself"), ("a.h5", "HDF5"), ("a.pkl", "pickle"), ("a.zip", "cannot be unpacked")],
)
def test_what_cannot_be_read_is_named(configs, trained, tmp_path, task, name, words):
    (path := tmp_path / name).write_bytes(bytes(range(256)))
    messages = [refusal("data", "-c", configs[task], "--data.path", given) for given in (path, tmp_path)]
    for message in [*messages, refusal("predict", trained(task), path)]:
        assert words in message
        assert "encoding" not in message
