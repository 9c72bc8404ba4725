"""Document classification."""

from triptych._support.lazy import lazy_names
from triptych.registry import TaskSpec

SPEC = TaskSpec(
    name="documents",
    data=f"{__name__}.data.DocumentData",
    module=f"{__name__}.module.DocumentModule",
    predictor=f"{__name__}.predictor.DocumentPredictor",
    scorer=f"{__name__}.scorer.DocumentScorer",
    config=f"{__name__}.config.DocumentTaskConfig",
    options=f"{__name__}.config.DocumentOptions",
    network=f"{__name__}.model.DocumentClassifier",
    network_config=f"{__name__}.config.DocumentClassifierConfig",
    description=f"{__name__}.model.DocumentDescription",
    families={
        "bert": f"{__name__}.bert.BERT",
        "distilbert": f"{__name__}.bert.DISTILBERT",
        "roberta": f"{__name__}.bert.ROBERTA",
        "xlm-roberta": f"{__name__}.bert.XLM_ROBERTA",
        "modernbert": f"{__name__}.modernbert.MODERNBERT",
    },
    shares_encoder=True,
)

__getattr__ = lazy_names(
    __name__, DocumentData="data", DocumentOptions="config", DocumentModule="module", DocumentTaskConfig="config"
)
