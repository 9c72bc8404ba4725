"""Reading data as training does."""

from triptych.tasks.documents.data import DocumentData
from triptych.tasks.images.data import ImageData
from triptych.tasks.language_model.data import LanguageData
from triptych.tasks.translation.data import TranslationData


def documents(path, **options):
    return DocumentData(DocumentData.options_type(path=str(path), **options))


def images(path, **options):
    return ImageData(ImageData.options_type(path=str(path), **options))


def translation(path, **options):
    return TranslationData(TranslationData.options_type(path=str(path), **options))


def language(path, **options):
    return LanguageData(LanguageData.options_type(path=str(path), **options))


def content(data, *splits):
    """The (input, target) pairs of some splits or of all, sorted. A single label is given as itself."""
    examples = [e for split in splits or data.corpus.splits for e in data.examples(data.corpus.splits[split])]
    return sorted((e.input, ";".join(e.target) if isinstance(e.target, list) else e.target) for e in examples)


def warnings(data):
    return "\n".join(data.summary["warnings"])


def layout(data):
    return "\n".join(data.summary["layout"])
