import json
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

from triptych.runs.predictor import Predictor
from triptych.version import __version__

_ONNX_INPUTS = {
    "documents": (
        "`tokens`: int64 (batch, length), the ids that `tokenizer.json` gives with `encode_special_tokens` on, cut to "
        "`max_length` and padded on the right with `control.pad`"
    ),
    "images": (
        "`pixels`: uint8 (batch, channels, size, size), RGB or grey and not normalised. Turn the image upright, put "
        "any transparency on white, and resize it whole: bicubically, unless `resize` below is bilinear"
    ),
}


def model_card(predictor: Predictor, results: dict[str, Any], onnx: bool) -> str:
    task = predictor.description.task
    tag, kind, example = predictor.card
    parameters = sum(parameter.numel() for parameter in predictor.network.parameters())
    architecture = asdict(predictor.config)
    if source := architecture["core"]["attention"]["source"]:
        architecture["core"]["attention"]["source"] = PurePath(source).name
    sections = [
        f"---\nlibrary_name: triptych\npipeline_tag: {tag}\n---",
        f"# {kind}\n\nA transformer of {parameters:,} parameters, exported by Triptych {__version__}.",
        f'## Use\n\n```python\nimport triptych\n\nmodel = triptych.load("this/folder")\nmodel([{example}])\n```',
    ]
    if source:
        sections.append("It has an attention class of its own. Read that code, and then load with `trust_code=True`.")
    if onnx:
        sections.append(
            f"`model.onnx` takes {_ONNX_INPUTS[task]}. It gives `probabilities`: float32 (batch, classes), calibrated, "
            "in the order of the labels below."
        )
    if results:
        scores = "\n".join(f"| {name} | {value:.4f} |" for name, value in results["metrics"].items())
        data = {"name": PurePath(results["data"]["path"]).name, "splits": results["data"]["splits"]}
        facts = {"data": data} | {
            key: results[key] for key in ("signatures", "seed", "training", "commit") if key in results
        }
        if origin := results.get("pretrained"):
            facts["pretrained"] = PurePath(origin).name if PurePath(origin).is_absolute() else origin
        sections.append(f"## Results\n\n| metric | value |\n| --- | --- |\n{scores}")
        sections.append(f"## Training\n\n{_as_code(facts)}")
    sections.append(f"## Inputs and outputs\n\n{_as_code(asdict(predictor.description))}")
    sections.append(f"## Architecture\n\n{_as_code(architecture)}")
    sections.append("## Limits\n\nIts scores hold only for data like that which it was tested on.")
    return "\n\n".join(sections) + "\n"


def _as_code(value: Any) -> str:
    """JSON escapes line ends, so no label or file name can close the fence and become markup."""
    return f"```json\n{json.dumps(value, indent=2, ensure_ascii=False)}\n```"
