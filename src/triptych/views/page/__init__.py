"""Renders one input's attention as a self-contained web page."""

import base64
import hashlib
import html
import io
import json
from importlib.resources import files
from string import Template
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from triptych.errors import require
from triptych.inspection.attention import METHODS, Attention
from triptych.models.subjects import CUT, Labels
from triptych.views.page.matching import matches

MAX_WEIGHTS = 7_000_000
"""A page holds this many weights a model. Each takes 4/3 of a byte in base 64, so that stays under 10 MB."""
_STYLES = ("page.css", "parts.css", "paper.css")
_SCRIPTS = (
    *("weights.js", "elements.js", "colours.js", "choosing.js", "input.js"),
    *("answer.js", "row.js", "heads.js", "matrix.js", "panel.js"),
    *("picture.js", "print.js", "address.js", "page.js"),
)


def page_html(attention: Attention, other: Attention | None = None) -> str:
    """Renders the page. `other` is a second model's attention, which is shown beside the first."""
    models = [attention, *([other] if other else [])]
    page, style, script = _read("page.html"), _read(*_STYLES), f'"use strict";\n{_read(*_SCRIPTS)}'
    described = [_model(attention, other), *([_model(other, attention)] if other else [])]
    # With no "<" in it, the user's text cannot end the element that holds it.
    payload = json.dumps(described, separators=(",", ":")).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    names = " and ".join(filter(None, (model.model for model in models)))
    title = html.escape(" · ".join(filter(None, [attention.prediction[:60] or "Attention", names, "Triptych"])))
    return Template(page).substitute(title=title, style=style, script=script, script_hash=digest, data=payload)


def _read(*names: str) -> str:
    return "\n".join(files(__name__).joinpath(name).read_text("utf-8") for name in names)


def _model(attention: Attention, other: Attention | None) -> dict[str, Any]:
    _require_small_enough(attention)
    return {
        "name": attention.model,
        "wording": attention.wording._asdict(),
        "prediction": attention.prediction,
        "cut": attention.cut,
        "maps": [_map(attention, kind, other) for kind in attention.maps],
        "attributions": [
            {"method": method, "name": METHODS[method], "shares": _rounded(shares)}
            for method, shares in attention.attributions.items()
        ],
        "grid": attention.grid,
        "image": None if attention.pixels is None else _png_address(attention.pixels),
        "imageSize": None if attention.pixels is None else attention.pixels.shape[-1],
    }


def _require_small_enough(attention: Attention) -> None:
    require(attention.maps, "A page needs at least one layer.")
    maps = attention.maps.values()
    count, one_layer = (sum(part(m.weights).numel() for m in maps) for part in (lambda w: w, lambda w: w[0]))
    fitting = MAX_WEIGHTS // one_layer
    way_out = (
        f"keep at most {fitting} of the layers, as in --layers {'0' if fitting == 1 else f'0-{fitting - 1}'}"
        if fitting
        else "even one layer is too much, so shorten the input, merge it into --words, or save a .png"
    )
    require(count <= MAX_WEIGHTS, f"The page would hold {count:,} weights, past its {MAX_WEIGHTS:,}: {way_out}.")


def _map(attention: Attention, kind: str, other: Attention | None) -> dict[str, Any]:
    chosen = attention.maps[kind].scaled()
    weights = chosen.weights.nan_to_num()
    is_signed = bool(weights.min() < 0)
    # Attention often rests on control tokens and, under a causal mask, on the first.
    is_sink = torch.tensor([own.is_control or (kind, n) == ("decoder", 0) for n, own in enumerate(chosen.keys.items)])
    # The page can leave those out, so the rest of each row is stored at a scale of its own: a power of a half.
    halvings = -(weights.abs() * ~is_sink).amax(-1, keepdim=True).clamp(2**-60, 1).log2().ceil()
    weights = torch.where(is_sink, weights, weights * 2**halvings)
    # The square root spends the byte's steps on the small weights, of which there are most.
    steps = (weights.sign() * weights.abs().clamp(max=1).sqrt() * (127 if is_signed else 255)).round()
    return {
        "kind": kind,
        "layers": chosen.layers,
        "depth": sum(name.startswith(f"{kind}.") for name in attention.entropies),
        "heads": weights.shape[1],
        "queries": _axis(chosen.queries),
        "keys": _axis(chosen.keys),
        "matches": matches(attention, kind, other) if other else {},
        "scores": {name: _rounded(table) for name, table in chosen.scores.items()},
        "isSigned": is_signed,
        "sinks": is_sink.tolist(),
        "halvings": _base64(halvings.byte()),
        "weights": _base64(steps.to(torch.int8 if is_signed else torch.uint8)),
    }


def _base64(values: Tensor) -> str:
    return base64.b64encode(values.numpy().tobytes()).decode()


def _rounded(values: Tensor) -> list[float]:
    return [float(f"{value:.4g}") for value in values.nan_to_num().flatten().tolist()]


def _axis(labels: Labels) -> dict[str, Any]:
    words, owners = labels.words()
    return {"tokens": _tokens(labels), "words": _tokens(words), "owners": owners}


def _tokens(labels: Labels) -> list[dict[str, Any]]:
    """Describes tokens for the page. `piece` is for running text, where a character that tokens share appears once.

    A further token of a character is a dot there, and elsewhere that character with the dot.
    """
    return [
        {
            "text": label.shown + "·" * (0 < len(label.text) <= label.shared),
            "piece": label.piece(label.shared) or ("·" if label.shared else "␣"),
            "gap": label.gap if label.gap == CUT else label.gap[:2],
            "isControl": label.is_control,
        }
        for label in labels.items
    ]


def _png_address(pixels: Any) -> str:
    Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)).save(file := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
