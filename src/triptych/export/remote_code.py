"""Writes a model that no class of transformers fits, with its own modelling code, for `trust_remote_code=True`."""

import importlib
import importlib.metadata
import importlib.util
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import torch

from triptych.errors import InputError, require
from triptych.export.flat_source import flat_modules
from triptych.export.tokenizer_export import pad_on_the_left, write_tokenizer
from triptych.models.predictor import Predictor
from triptych.pretrained.generation import GENERATION_FILE, generation_file
from triptych.pretrained.published import OWN_MODEL_TYPE, Draft
from triptych.pretrained.vocabulary import quietly
from triptych.pretrained.weights import WEIGHT_FILES
from triptych.registry import code_in, set_code
from triptych.storage.checksums import pack_tensors

_MODULE, _CONFIG_CLASS, _MODEL_CLASS = "modeling_triptych", "TriptychConfig", "TriptychForCausalLM"
_CHECKED_TOKENS = 16


def draft_with_code(predictor: Predictor) -> Draft:
    """Gives all files of the export. The predictor's `modeling` names the module that wraps its network."""
    data, core, network = predictor.description, predictor.config.core, predictor.network
    whole = asdict(predictor.config)
    settings = {"model": {own.name: whole[own.name] for own in fields(predictor.config_type)}}
    weights = dict(network.named_buffers(remove_duplicate=False)) | network.state_dict()
    draft = Draft(predictor.config, data, predictor.tokenizer, weights, predictor.temperature, keeps_family=False)
    draft.files |= _code_files(predictor.modeling, settings)
    draft.files[WEIGHT_FILES[0]] = pack_tensors(
        {f"network.{name}": weight.detach().clone().contiguous() for name, weight in weights.items()}, format="pt"
    )
    write_tokenizer(draft, start=bool(data.opening), end=False)
    pad_on_the_left(draft)
    draft.files[GENERATION_FILE] = generation_file(data) | {"bos_token_id": data.first_token}
    draft.files["config.json"] = {
        "model_type": OWN_MODEL_TYPE,
        "architectures": [_MODEL_CLASS],
        "auto_map": {"AutoConfig": f"{_MODULE}.{_CONFIG_CLASS}", "AutoModelForCausalLM": f"{_MODULE}.{_MODEL_CLASS}"},
        "dtype": "float32",
        "vocab_size": data.vocabulary_size,
        "hidden_size": core.width,
        "num_hidden_layers": core.layers,
        "max_position_embeddings": data.longest,
        "pad_token_id": data.control.pad,
        "bos_token_id": data.control.start,
        "eos_token_id": data.control.end,
        "opening": data.opening,
        "seed": predictor.seed,
        **settings,
    }
    return draft


def _code_files(modeling: str, settings: dict[str, Any]) -> dict[str, bytes]:
    """Also points the `settings` at the copies of the user's code."""
    wrapper: Any = importlib.util.find_spec(modeling)
    roots = {_MODULE: Path(wrapper.origin).read_bytes()}
    for key, plugin in code_in(settings).items():
        require(
            not plugin.imports_sha256(),
            f"{plugin.source} imports other files of yours, which an export does not carry: put its code in one file.",
        )
        code = plugin.load()
        roots[name := f"own_{code.sha256[:8]}"] = code.text
        set_code(settings, key, f"{name}.{plugin.symbol}", None)
    modules = flat_modules(roots)
    named = "".join(f"    from .{name} import __name__\n" for name in sorted(modules) if name != _MODULE)
    modules[_MODULE] += f"\n\nif False:  # transformers copies the files that are named in this way.\n{named}"
    files = {f"{name}.py": text.encode() for name, text in modules.items()}
    with suppress(importlib.metadata.PackageNotFoundError):
        if licence := importlib.metadata.distribution("triptych").read_text("licenses/LICENSE"):
            files["LICENSE-triptych.txt"] = licence.encode()
    return files


@torch.no_grad()
def require_same_logits(predictor: Predictor, folder: Path) -> None:
    """Loads the export with its own code, since a user's class may need more of Triptych than it carries."""
    data = predictor.description
    tokens = torch.randint(
        data.vocabulary_size, (2, min(_CHECKED_TOKENS, data.max_length)), generator=torch.Generator()
    )
    try:
        with _as_package(folder) as package, quietly():
            model = getattr(importlib.import_module(f"{package}.{_MODULE}"), _MODEL_CLASS).from_pretrained(folder)
            logits = model(tokens).logits
    except Exception as error:  # The user's code may raise anything.
        raise InputError(f"The model's code does not run apart from Triptych: {error!r}.") from error
    require(
        torch.allclose(logits, predictor.network(tokens), atol=1e-3, rtol=1e-3),
        "The export gives other logits than the model. A network of your own must compute them in `features`.",
    )


@contextmanager
def _as_package(folder: Path) -> Iterator[str]:
    spec = ModuleSpec(name := f"export_{uuid.uuid4().hex}", None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules[name], wrote_none = importlib.util.module_from_spec(spec), sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield name
    finally:
        sys.dont_write_bytecode = wrote_none
