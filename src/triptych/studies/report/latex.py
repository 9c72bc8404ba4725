"""Sets a report's tables and figures for a paper. A table is split to fit 5.5 inches, and never scaled down."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence

from triptych.studies.report.figures import slug
from triptych.studies.report.tables import Table

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': "''"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"▲": r"$\blacktriangle$", "▼": r"$\blacktriangledown$", "○": r"$\circ$", "↗": r"$\nearrow$"},
    **{"†": r"$\dagger$", "‡": r"$\ddagger$", "±": r"$\pm$", "×": r"$\times$", "≤": r"$\le$", "≥": r"$\ge$"},
    **{"Λ": r"$\Lambda$", "λ": r"$\lambda$", "∞": r"$\infty$", "≈": r"$\approx$", "≠": r"$\ne$", "−": "$-$"},
    **{"√": r"$\surd$", "\u201c": "{``}", "\u2018": "{`}"},
    **{letter: f"$\\{unicodedata.name(letter).split()[-1].lower()}$" for letter in "αβγδεζηθικμνξπρστυφχψω"},
    **{letter: f"$\\{unicodedata.name(letter).split()[-1].title()}$" for letter in "ΓΔΘΞΠΣΦΨΩ"},
}
_BEYOND_PDFLATEX = "[^\x00-\u017f\u2013\u2014\u2018\u2019\u201c\u201d\u2026←→]"
_LETTERS_ACROSS, _GAP, _WIDEST_CELL = 92, 2, 30
"""These count letters of average width in \\footnotesize: in 5.5 inches, between columns, and in a cell's line."""
_LINES_DOWN = 48
_OPENING_QUOTE = re.compile(r"""(?<![\w.,;!?)\]}>%$"'])["'](?=\S)""")
_HEADER_BREAK = re.compile(r": | (?=at \d)|, (?=lower is)")


def latex_tables(tables: Iterable[Table], stem: str) -> dict[str, str]:
    """Maps each table's label to its source."""
    found: dict[str, str] = {}
    for table in tables:
        name = slug(f"{stem} {table.title}", found)
        floats = []
        for number, blocks in enumerate(_pages(table)):
            caption = ". ".join([table.title + ", continued" * bool(number), *table.notes[:1]])
            label = f"tab:{name}{f'-part-{number + 1}' * bool(number)}"
            lines = [r"\begin{table*}", r"\centering", rf"\caption{{{_text(caption)}}}", rf"\label{{{label}}}"]
            lines += [r"\smallskip\footnotesize\setlength{\tabcolsep}{4pt}", "\n\\par\\medskip\n".join(blocks)]
            floats.append("\n".join([*lines, "\\end{table*}\n"]))
        found[name] = "\n".join(floats)
    return found


def latex_figures(captions: Mapping[str, str]) -> list[str]:
    """Includes the PDF of each name, with its caption."""
    return [
        "\\begin{figure*}\n\\centering\n"
        f"\\includegraphics[width=\\linewidth,height=0.88\\textheight,keepaspectratio]{{{name}.pdf}}\n"
        f"\\caption{{{_text(caption)}}}\n\\label{{fig:{name}}}\n\\end{{figure*}}\n"
        for name, caption in captions.items()
    ]


def engine_note(parts: Iterable[str]) -> str:
    """Says what these sources need, if pdflatex cannot set them."""
    foreign = "".join(sorted(set(re.findall(_BEYOND_PDFLATEX, "".join(parts))))[:20])
    return foreign and f"The report's LaTeX needs XeLaTeX or LuaLaTeX, and a font that has {foreign}."


def latex_file(parts: Iterable[str], packages: str, engine: str) -> str:
    notes = filter(None, [rf"It needs \usepackage{{{packages}}}.", engine])
    return "\n".join([*(f"% {note}" for note in notes), *parts])


def _pages(table: Table) -> list[list[str]]:
    """Splits a table into blocks of columns and rows, and gathers those that fit on one page."""
    body = [[_broken(cell.replace(" ± ", "±"), _WIDEST_CELL) for cell in row] for row in table.rows]
    widths = [max(_width(line) for row in body for line in row[number]) for number in range(len(table.header))]
    widths = [max([width, *map(_width, name.split())]) for width, name in zip(widths, table.header, strict=True)]
    header = [
        [line for part in _HEADER_BREAK.split(name) for line in _broken(part, max(width, 12))]
        for name, width in zip(table.header, widths, strict=True)
    ]
    widths = [max(width, *map(_width, lines)) for width, lines in zip(widths, header, strict=True)]
    step = (_LINES_DOWN - 8) // max(len(cell) for row in body for cell in row)
    pages: list[list[str]] = []
    room = 0
    for numbers in (groups := list(_column_groups(table.header, widths))):
        for start in range(0, len(body), step):
            rows = [[row[number] for number in numbers] for row in [header, *body[start : start + step]]]
            if (lines := 2 + sum(max(map(len, row)) for row in rows)) > room:
                pages.append([])
                room = _LINES_DOWN
            pages[-1].append(_tabular(rows, fills_width=len(groups) > 1))
            room -= lines
    return pages


def _column_groups(header: Sequence[str], widths: Sequence[float]) -> Iterator[list[int]]:
    """Repeats the names in each group, and keeps the columns of one task together where they fit."""

    def fits(numbers: list[int]) -> bool:
        return sum(widths[number] + _GAP for number in numbers) <= _LETTERS_ACROSS

    tasks, group = [_HEADER_BREAK.split(name)[0] for name in header], [0]
    for number in range(1, len(header)):
        own = [other for other in range(1, len(header)) if tasks[other] == tasks[number]]
        coming = own if own[0] == number and fits([0, *own]) else [number]
        if len(group) > 1 and not fits(group + coming):
            yield group
            group = [0]
        group.append(number)
    yield group


def _tabular(rows: list[list[list[str]]], *, fills_width: bool) -> str:
    def cell(lines: list[str], side: str) -> str:
        joined = r"\\".join(map(_text, lines))
        return joined if len(lines) == 1 else rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{joined}\end{{tabular}}"

    columns = zip(*rows[1:], strict=True)
    sides = "".join("r" if all(re.fullmatch(r"[\d,.]*", lines[0]) for lines in own) else "l" for own in columns)
    header, *body = (" & ".join(map(cell, row, sides)) + r" \\" for row in rows)
    start, end = rf"\begin{{tabular}}{{@{{}}{sides}@{{}}}}", r"\end{tabular}"
    if fills_width:
        start, end = rf"\begin{{tabular*}}{{\linewidth}}{{@{{\extracolsep{{\fill}}}}{sides}@{{}}}}", r"\end{tabular*}"
    return "\n".join([start, r"\toprule", header, r"\midrule", *body, r"\bottomrule", end])


def _broken(text: str, width: float) -> list[str]:
    return textwrap.wrap(text, int(width), break_long_words=width >= _WIDEST_CELL) or [""]


def _width(text: str) -> float:
    return sum(0.7 if c in " .,()il" else 1.6 if c.isupper() or c in "mw+=%&#" or not c.isascii() else 1 for c in text)


def _text(plain: str) -> str:
    text = _OPENING_QUOTE.sub(lambda quote: "\u201c" if quote[0] == '"' else "\u2018", " ".join(plain.split()))
    return "".join(_LATEX.get(character, character) for character in text)
