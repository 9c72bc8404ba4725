"""What the published language models share, and their tokenizers in a model from scratch."""

from dataclasses import replace
from pathlib import Path

from triptych._support.plugins import entries
from triptych.data.tokenizer import Tokenizer
from triptych.errors import InputError, require
from triptych.nn.tokens import ControlTokens, Template
from triptych.pretrained.generation import read_generation
from triptych.pretrained.lone_tokenizer import read_tokenizer
from triptych.pretrained.published import Published
from triptych.pretrained.vocabulary import read_vocabulary
from triptych.tasks.language_model.model import LanguageModelDescription

# A chat's markers are not control tokens, so that a prompt can hold them.
_CONTROL = r"<\|(endoftext|begin_of_text|end_of_text)\|>|<(s|/s|unk|pad)>"


def describe_language_model(model: Published, max_length: int) -> tuple[LanguageModelDescription, Tokenizer]:
    vocabulary = read_vocabulary(model, _CONTROL, by_role=False)
    tokenizer, opening = vocabulary.tokenizer, vocabulary.template.before
    # A config that was made for a new vocabulary often keeps the original's id, past the end of its own.
    ends = [*entries(model.config.get("eos_token_id")), vocabulary.roles.get("eos"), tokenizer.find("<|endoftext|>")]
    if (end := next((own for own in ends if own is not None and 0 <= own < len(tokenizer)), None)) is None:
        raise InputError(f"{model.name}: its eos_token_id is not a token of its vocabulary.")
    description = LanguageModelDescription(
        vocabulary_size=len(tokenizer),
        max_length=max_length,
        text_columns=[],
        control=vocabulary.control(end, (*opening, end)[0], end, frame_documents=bool(opening)),
        generation=read_generation(model, end),
    )
    return description, tokenizer


def borrowed_tokenizer(name: str, place: Path) -> tuple[Tokenizer, ControlTokens]:
    """Reads the tokenizer that `data.tokenizer` names. Its end token separates documents."""
    vocabulary = read_tokenizer(name, place, _CONTROL)
    tokenizer, opening = vocabulary.tokenizer, vocabulary.template.before
    require(
        tokenizer.language_codes is None, f"{name} has a translator's pair of tokenizers, and data.tokenizer takes one."
    )
    if (end := vocabulary.roles.get("eos", vocabulary.roles.get("sep"))) is None:
        raise InputError(f"{name} has no token to end a document with: give it an eos_token.")
    if vocabulary.template.after:  # An encoder's frame would close every prompt, also in an export of its files.
        opening, tokenizer.original = (), None
    control = vocabulary.control(end, (*opening, end)[0], end, frame_documents=bool(opening))
    return tokenizer, replace(control, template=Template(before=opening))
