from triptych.evaluation.scorer import Metric
from triptych.storage.config_files import read_config
from triptych.studies.design import Design
from triptych.studies.plan import plan_study
from triptych.studies.records import Record
from triptych.studies.variants import combine, parse_variation

SCORE = Metric("score", higher_is_better=True)


def arms(config, folder, *variations, named=(), overrides=(), trains_here=True, **design):
    variants = combine(named, list(map(parse_variation, variations)))
    return plan_study(
        {"a": read_config(config)}, variants, overrides, folder, Design(**design), trains_here=trains_here
    )


def record(values, name="b", measure=SCORE, config="a", **more):
    """`values` are by seed, or a list."""
    values = values if isinstance(values, dict) else dict(enumerate(map(float, values)))
    facts = {"parameters": 1, "throughput": 1.0} if values else {}
    names = {"config": config, "title": config, "variant": name, "label": name}
    return Record(compared=[measure], **names | facts | {"scores": {measure.name: values}} | more)
