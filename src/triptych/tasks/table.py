from triptych.tasks.documents import DocumentTask
from triptych.tasks.images import ImageTask
from triptych.tasks.language import LanguageTask
from triptych.tasks.single import SingleTask
from triptych.tasks.translation import TranslationTask

SINGLE_TASKS: dict[str, type[SingleTask]] = {
    "translation": TranslationTask,
    "documents": DocumentTask,
    "images": ImageTask,
    "language_model": LanguageTask,
}
