"""Exports a model to a folder of its own with a model card, in Triptych's format or another library's."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from triptych._support.version import __version__
from triptych.data.trained_on import withhold_record
from triptych.errors import InputError, require
from triptych.export.onnx import GRAPH_FILE, write_onnx
from triptych.export.publishing import write_published
from triptych.models.engines import TITLES, OnEngine, engine_type, measure_agreement, refuse_without_network
from triptych.models.loading import load_predictor
from triptych.models.predictor import Predictor
from triptych.pretrained.generation import GENERATION_FILE
from triptych.pretrained.published import Draft
from triptych.registry import code_in
from triptych.storage.model_folder import CONFIG_FILE, copy_trained_on, write_model
from triptych.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)

_LIMITS = "## Limits\n\nIts scores hold only for data like that which it was tested on."


InputFinder = Callable[[Predictor], tuple[list[Any], str]]
"""Returns the inputs on which to compare an engine with the original, and a name for them."""


def export_model(
    run: Path,
    folder: Path,
    form: str,
    find_inputs: InputFinder,
    *,
    int8: bool = False,
    task: str | None = None,
    trust_code: bool = False,
) -> None:
    """Writes a run's model and its card into `folder`, whole or not at all. `form` is a value of --format."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not empty: export to a new folder.")
    predictor = load_predictor(run, "cpu", task=task, trust_code=trust_code)
    if isinstance(predictor, OnEngine):
        refuse_without_network(str(run), predictor.engine)
    results = _results_sections(RunFolder(run).read_results(predictor.task))
    with _staging(folder) as partial:
        if form == "transformers":
            sections = [*_published_card(predictor, _write_for_transformers(predictor, partial)), *results]
        elif int8 or form == "ctranslate2":  # Without int8, the ONNX graph only stands beside the torch weights.
            notes = _write_for_engine(predictor, partial, form, find_inputs, int8)
            caution = ["The results below are the original's."] if results else []
            sections = _own_card(predictor, partial, [*notes, *caution, *results])
        else:
            predictor.save(partial)
            notes = _write_graph(predictor, partial) if form == "onnx" else []
            sections = _own_card(predictor, partial, [*notes, *results])
        (partial / "README.md").write_text("\n\n".join([*sections, _LIMITS]) + "\n", encoding="utf-8")


def _write_for_transformers(predictor: Predictor, folder: Path) -> Draft:
    draft = write_published(predictor, folder)
    copy_trained_on(predictor.trained_on, folder)
    for caveat in draft.caveats:
        logger.warning(caveat)
    return draft


def _write_graph(predictor: Predictor, folder: Path) -> list[str]:
    """Returns notes for the model card."""
    write_onnx(graph := predictor.onnx_graph(), folder / GRAPH_FILE)
    return [f"`{GRAPH_FILE}` takes {graph.usage}. It gives {graph.gives}."]


def _write_for_engine(
    predictor: Predictor, folder: Path, engine: str, find_inputs: InputFinder, int8: bool
) -> list[str]:
    """Converts the model, and compares the export with the original. Returns notes for the model card."""
    others = " or ".join(f"--format {name}" for name in predictor.engines) or "no --format"
    require(
        engine in predictor.engines, f"{TITLES[engine]} cannot run a model of the {predictor.task} task: use {others}."
    )
    kind, model = engine_type(type(predictor), engine), replace(predictor.stored(), engine=engine)
    inputs, source = find_inputs(predictor)
    usage = kind.convert(predictor, folder, int8=int8)
    write_model(folder, model)
    agreement = measure_agreement(predictor, kind(model, folder), inputs, source)
    if agreement.is_low:
        logger.warning(f"{agreement.text} Score it with `triptych evaluate` before you rely on it.")
    else:
        logger.info(agreement.text)
    return [f"It runs on {TITLES[engine]}. {usage}", agreement.text]


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder, whose files move into `folder` once all are written."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as temporary:
            yield Path(temporary)
            withhold_record(Path(temporary))
            for file in list(Path(temporary).iterdir()):
                file.rename(folder / file.name)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _published_card(predictor: Predictor, draft: Draft) -> list[str]:
    (tag, kind, example), (name,) = predictor.card, draft.files[CONFIG_FILE]["architectures"]
    options = ", truncation=True" if tag == "text-classification" else ""
    options += ", trust_remote_code=True" if "auto_map" in draft.files[CONFIG_FILE] else ""
    use = f'model = transformers.pipeline("{tag}", "this/folder"{options})\nmodel({example})'
    # transformers has no pipeline for encoder-decoder models.
    if draft.files.get(GENERATION_FILE, {}).get("decoder_start_token_id") is not None:
        prefix = getattr(draft.description, "prefix", "").strip()
        text = f"{json.dumps(prefix + ' ')} + {example}" if prefix else example
        use = (
            'tokenizer = transformers.AutoTokenizer.from_pretrained("this/folder")\n'
            'model = transformers.AutoModelForSeq2SeqLM.from_pretrained("this/folder")\n'
            f'inputs = tokenizer({text}, return_tensors="pt")\n'
            "tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True)"
        )
    return [
        f"---\nlibrary_name: transformers\npipeline_tag: {tag}\n---",
        f"# {kind}\n\nA {name}, exported by Triptych {__version__}.",
        f"## Use\n\n```python\nimport transformers\n\n{use}\n```",
        *draft.caveats,
    ]


def _own_card(predictor: Predictor, folder: Path, notes: list[str]) -> list[str]:
    """Returns the card's sections for the model that has been written to `folder`."""
    stored = json.loads((folder / CONFIG_FILE).read_bytes())
    tag, kind, example = predictor.card
    parameters = sum(parameter.numel() for parameter in predictor.network.parameters())
    sections = [
        f"---\nlibrary_name: triptych\npipeline_tag: {tag}\n---",
        f"# {kind}\n\nA transformer of {parameters:,} parameters, exported by Triptych {__version__}.",
        f'## Use\n\n```python\nimport triptych\n\nmodel = triptych.load("this/folder")\nmodel([{example}])\n```',
    ]
    if code_in(stored):
        sections.append("It has code of its own. Read that code, and then load with `trust_code=True`.")
    inputs, architecture = _as_code(stored["data"]), _as_code(stored["model"])
    return [*sections, *notes, f"## Inputs and outputs\n\n{inputs}", f"## Architecture\n\n{architecture}"]


def _results_sections(results: dict[str, Any]) -> list[str]:
    if not results:
        return []
    scores = "\n".join(f"| {name} | {value:.4f} |" for name, value in results["metrics"].items())
    data = {"name": PurePath(results["data"]["path"]).name, "splits": results["data"]["splits"]}
    facts = {"data": data} | {
        key: results[key] for key in ("signatures", "seed", "training", "commit", "revisions") if key in results
    }
    if origin := results.get("pretrained"):
        facts["pretrained"] = PurePath(origin).name if PurePath(origin).is_absolute() else origin
    return [f"## Results\n\n| metric | value |\n| --- | --- |\n{scores}", f"## Training\n\n{_as_code(facts)}"]


def _as_code(value: Any) -> str:
    """Formats a value as a JSON block. JSON escapes line ends, so no label or file name can close the fence."""
    return f"```json\n{json.dumps(value, indent=2, ensure_ascii=False)}\n```"
