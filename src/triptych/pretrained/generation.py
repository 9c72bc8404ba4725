"""Reads and writes generation_config.json."""

import logging
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from triptych._support.plugins import entries
from triptych.errors import InputError, listing
from triptych.nn.beam import SearchConfig
from triptych.nn.generation import Generation
from triptych.pretrained.published import Published

logger = logging.getLogger(__name__)

GENERATION_FILE = "generation_config.json"
_SEARCH = {"beam_size": "num_beams", "length_penalty": "length_penalty", "no_repeat_ngram": "no_repeat_ngram_size"}
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
"""These are the sampling options, with their defaults in transformers."""
_CHECKED: dict[str, Any] = {
    **dict.fromkeys(["num_beams", "max_length", "max_new_tokens"], PositiveInt),
    **dict.fromkeys(["top_k", "no_repeat_ngram_size"], NonNegativeInt),
    "temperature": Annotated[float, Field(ge=0)],
    "top_p": Annotated[float, Field(gt=0, le=1)],
    "repetition_penalty": PositiveFloat,
    "length_penalty": float,
    "eos_token_id": NonNegativeInt | list[NonNegativeInt],
    "suppress_tokens": list[NonNegativeInt],
    "bad_words_ids": list[list[NonNegativeInt]],
}
_UNSUPPORTED = {
    **dict.fromkeys(["min_length", "min_new_tokens", "min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"], 0),
    **dict.fromkeys(["typical_p", "encoder_repetition_penalty", "num_beam_groups", "guidance_scale"], 1),
    **dict.fromkeys(["early_stopping", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["forced_bos_token_id", "exponential_decay_length_penalty", "top_h", "max_time"], None),
    **dict.fromkeys(["dola_layers", "watermarking_config", "constraints"], None),
    "token_healing": False,
    **dict.fromkeys(["begin_suppress_tokens", "sequence_bias", "stop_strings", "force_words_ids"], None),
}
"""Triptych supports none of these options. Each maps to the value that turns it off."""
_NOT_IN_SEARCH = {"do_sample": False, "repetition_penalty": 1}
_NOT_IN_SAMPLING = {"num_beams": 1, "forced_eos_token_id": None}


def read_generation(model: Published, end: int, *, searches: bool = False) -> Generation:
    """Reads the decoding rules, and warns of unsupported ones. A translator `searches`; a language model samples."""
    options, size = _options(model), model.config["vocab_size"]
    words = options.get("bad_words_ids", [])
    off_values = _UNSUPPORTED | (_NOT_IN_SEARCH if searches else _NOT_IN_SAMPLING)
    if searches:
        off_values["forced_eos_token_id"] = end
    elif "max_new_tokens" not in options:
        off_values["max_length"] = None
    others = [name for name, off in off_values.items() if options.get(name, off) != off]
    if any(len(word) > 1 for word in words):
        others.append("bad_words_ids")
    if others:
        logger.warning(f"{model.name}: its {listing(others)} is not followed, so transformers may write other text.")
    banned = {word[0] for word in words if len(word) == 1 and word != [end]} | {*options.get("suppress_tokens", [])}
    shared: dict[str, Any] = {"banned": tuple(sorted(token for token in banned if token < size))}
    if searches:
        renormalise, force_end = bool(options.get("renormalize_logits")), options.get("forced_eos_token_id") == end
        return Generation(**shared, renormalise=renormalise, force_end=force_end)
    sampling = {name: options.get(name, usual) or None for name, usual in _SAMPLING.items() if options.get("do_sample")}
    return Generation(
        **shared,
        stops=tuple(token for token in entries(options.get("eos_token_id", end)) if token != end and token < size),
        repetition_penalty=options.get("repetition_penalty", 1.0),
        no_repeat_ngram=options.get("no_repeat_ngram_size", 0),
        sampling=sampling | {name: options[name] for name in options.keys() & {"max_new_tokens"}},
    )


def read_search(model: Published, beam_size: int) -> SearchConfig:
    """Reads the beam search settings. `beam_size` is the default for a model that names none."""
    options = _options(model)
    found = {ours: options[theirs] for ours, theirs in _SEARCH.items() if theirs in options}
    # transformers counts the start token in max_length.
    longest = options.get("max_new_tokens") or options.get("max_length", 1) - 1
    return SearchConfig(**{"beam_size": beam_size} | found, max_length=longest or None)


def generation_file(description: Any, search: SearchConfig | None = None) -> dict[str, Any]:
    rules, control = description.generation, description.control
    options = {
        "pad_token_id": control.pad,
        "eos_token_id": [control.end, *rules.stops] if rules.stops else control.end,
        "bad_words_ids": [[token] for token in rules.banned] or None,
        "renormalize_logits": rules.renormalise or None,
        "forced_eos_token_id": control.end if rules.force_end else None,
        "repetition_penalty": rules.repetition_penalty,
        "no_repeat_ngram_size": rules.no_repeat_ngram,
        "do_sample": "temperature" in rules.sampling,
        **{name: value or 0 for name, value in rules.sampling.items()},
    }
    if search:
        options |= {theirs: getattr(search, ours) for ours, theirs in _SEARCH.items()}
        longest = min(search.max_length or description.max_length, description.max_length)
        options |= {"decoder_start_token_id": control.start, "max_length": longest + 1}
    return {name: value for name, value in options.items() if value is not None}


def _options(model: Published) -> dict[str, Any]:
    """Reads and validates the generation options. Older models keep them in config.json."""
    own = model.read(GENERATION_FILE)
    options = {name: value for name, value in (own or model.config).items() if value is not None}
    if not own and options.get("max_length") == 20:  # Old versions wrote this default into every config.json.
        del options["max_length"]
    for name in sorted(options.keys() & _CHECKED.keys()):
        try:
            options[name] = TypeAdapter(_CHECKED[name]).validate_python(options[name])
        except ValidationError as error:
            why = error.errors()[0]["msg"].replace("Input", "it", 1)
            raise InputError(f"{model.name}: its {name} is {options[name]!r}, and {why}.") from error
    return options
