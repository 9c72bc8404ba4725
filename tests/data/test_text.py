import gzip

import pytest

from triptych import InputError
from triptych.data.files.reading import Reading
from triptych.data.files.text import MAX_CHARACTERS, read_lines
from triptych.tasks.translation.languages import sentences

LINES = ["plain", "it’s “naïve” – £5 ½ €", "", "Größe"]


def lines_of(tmp_path, content, name="file.txt", **options):
    (tmp_path / name).write_bytes(content)
    return list(read_lines(tmp_path / name, Reading(**options)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_usual_encoding_and_line_end(tmp_path, encoding, end):
    assert lines_of(tmp_path, end.join(LINES).encode(encoding)) == LINES
    assert lines_of(tmp_path, gzip.compress((end.join(LINES) + end).encode(encoding)), "file.txt.gz") == LINES


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(tmp_path, encoding):
    assert lines_of(tmp_path, ("plain words\n" * 100_000 + "café\n").encode(encoding))[-1] == "café"


@pytest.mark.parametrize("lead", ["", "a", "ab"])
def test_a_long_line_of_multibyte_characters_is_utf8(tmp_path, lead):
    assert lines_of(tmp_path, (lead + "語" * 100_000).encode()) == [lead + "語" * 100_000]


def test_only_a_line_feed_ends_a_line(tmp_path):
    assert lines_of(tmp_path, "a\u2028b\u2029c\x85d\x0ce\rf\ng\n".encode()) == ["a\u2028b\u2029c\x85d\x0ce f", "g"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line", ["é", "£5", "25°C", "¿Qué?", "a;3.600 €", "l’été à Noël", "x\xa0y"])
def test_a_very_short_file_is_read_rightly_or_refused(tmp_path, line, encoding):
    try:
        assert lines_of(tmp_path, f"{line}\n".encode(encoding)) == [line]
    except InputError as error:
        assert (encoding, "--data.encoding" in str(error)) == ("cp1252", True)


@pytest.mark.parametrize(
    ("line", "encoding"),
    [("日本語です、こんにちは", "euc_jp"), ("日本語です、こんにちは", "shift_jis"), ("Привет, мир", "cp1251")],
)
def test_another_encoding_is_refused_and_can_be_named(tmp_path, line, encoding):
    content = f"{line}\n".encode(encoding) * 20
    with pytest.raises(InputError, match=r"--data\.encoding"):
        lines_of(tmp_path, content)
    assert lines_of(tmp_path, content, encoding=encoding) == [line] * 20


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"fine\ncaf\xe9\n", {"encoding": "utf-8"}, "line 2 is not utf-8"),
        (b"fine", {"encoding": "klingon"}, "not a known encoding"),
        (b"fine\n" + b"x" * (MAX_CHARACTERS + 5), {}, "line 2 is past the limit"),
        (gzip.compress(b"fine\n" * 1000)[:-9], {"name": "cut.gz"}, "not a whole gzip"),
    ],
    ids=["bytes", "encoding", "length", "gzip"],
)
def test_refusals(tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        lines_of(tmp_path, content, **options)


@pytest.mark.parametrize(
    ("language", "marked"),
    [
        ("en", "It opens at 9. |Is it far? |No! |“We are closed.” |Come back…"),
        ("en", "Dr. Lee and J. K. Smith of the U.S. Navy paid $3.50, e.g. On Jan. 5 at No. 7. |So did I"),
        ("en", 'A sign reads "Stop. Look" (see p. 3. Or not) at a.com. |1. Turn left.'),
        ("en", "it rains. |we stay in."),
        ("de", "Am 3. Oktober gibt es z. B. Brot bzw. Kuchen. |Äpfel auch."),
        ("es", "Llueve. |¿Vienes?"),
        ("ja", "雨です。|「はい。」|行きます。"),
    ],
)
def test_a_line_splits_only_where_a_sentence_ends(language, marked):
    assert list(sentences(marked.replace("|", ""), language)) == [part.strip() for part in marked.split("|")]
