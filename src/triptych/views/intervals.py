from typing import NamedTuple

from triptych.views.canvas import Picture, as_bytes, plain_text

_COLOURS = {"better": "#1b7f5c", "worse": "#c2571a", "baseline": "#222222"}
_UNDECIDED = "#5b7391"


class Interval(NamedTuple):
    label: str
    mean: float
    margin: float | None
    values: list[float]
    verdict: str


def intervals_png(panels: dict[str, list[Interval]]) -> bytes:
    """One panel for each title: every row's mean, interval and single values, against the first row's mean."""
    heights = [len(rows) + 2.2 for rows in panels.values()]
    figure = Picture(figsize=(7.5, min(200, 0.36 * sum(heights) + 0.3)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, rows) in zip(grid, panels.items(), strict=True):
        for place, row in enumerate(rows):
            colour = _COLOURS.get(row.verdict, _UNDECIDED)
            axes.errorbar(row.mean, place, xerr=row.margin, fmt="o", color=colour, capsize=3, linewidth=1.5)
            axes.plot(row.values, [place] * len(row.values), "|", color=colour, markersize=11, alpha=0.5)
            axes.text(1.02, place, row.verdict, transform=axes.get_yaxis_transform(), va="center", color=colour)
        if rows:
            axes.axvline(rows[0].mean, color="0.8", linewidth=1, zorder=0)
        labels = [row.label if len(row.label) <= 48 else f"…{row.label[-47:]}" for row in rows]
        axes.set_yticks(range(len(rows)), labels, **plain_text())
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.set_title(title, loc="left", fontweight="bold", fontsize=10, **plain_text())
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.supxlabel("Mean and 95% interval over seeds; each tick is one seed", fontsize=9, color="0.35")
    return as_bytes(figure)
