"""All that a task of your own is built from, under names that later releases keep. See docs/extending.md."""

from triptych.data.corpus import Corpus
from triptych.data.description import Description, TextDescription
from triptych.data.loader import Batch
from triptych.data.module import DataModule
from triptych.data.options import DataOptions, option
from triptych.data.plan import ExamplePlan, TokenPlan
from triptych.data.reader import Example, Reader
from triptych.data.tokenizer import Tokenizer
from triptych.evaluation.scorer import LOSS, Metric, Scorer
from triptych.models.predictor import Predictor
from triptych.models.subjects import Labels, Subject
from triptych.nn.config import ModelConfig, TextModelConfig
from triptych.nn.embedding import TextEmbedding
from triptych.nn.tokens import ControlTokens, pad
from triptych.tasks.text import TextDataModule
from triptych.tasks.text_config import TextOptions
from triptych.training.module import TaskModule
from triptych.training.task_config import TaskConfig
