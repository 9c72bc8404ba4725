"""What a task is, and how one is found. Shared code names no task: it asks a `TaskSpec`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import getitem
from typing import Any

from triptych._support.plugins import Plugin, entries, is_foreign
from triptych.errors import UntrustedCodeError, listing, require

TASKS = {
    "translation": "triptych.tasks.translation.SPEC",
    "documents": "triptych.tasks.documents.SPEC",
    "images": "triptych.tasks.images.SPEC",
    "language_model": "triptych.tasks.language_model.SPEC",
    "joint": "triptych.tasks.joint.SPEC",
    "probes": "triptych.tasks.probes.SPEC",
}
"""The built-in tasks. Each name is short for a source such as a user would give."""


@dataclass(frozen=True, kw_only=True, eq=False)
class TaskSpec:
    """The classes of a task. A class that is given as `module.Name` is imported only when it is needed."""

    name: str
    data: type | str
    """The LightningDataModule turns files into batches."""
    module: type | str
    """The LightningModule holds the forward pass, the loss and the metrics."""
    predictor: type | str = ""
    """The predictor turns inputs into results, for `predict`, `attend`, `export` and the model card."""
    scorer: type | str = ""
    """The scorer measures a model, for validation, the test, `evaluate` and `heads`."""
    config: type | str = ""
    """This names `module.config_type`, the `model` section of a config, so that it can be had without Lightning."""
    options: type | str = ""
    """This names `data.options_type`, the `data` section. Like the next three, it is optional."""
    network: type | str = ""
    """This names `predictor.network_type`, so that it can be had without the predictor."""
    network_config: type | str = ""
    """This names `predictor.config_type`: the part of the `model` section that a saved model keeps."""
    description: type | str = ""
    """This names `predictor.description_type`, which holds what the data decides about the model."""
    families: Mapping[str, Any] = field(default_factory=dict)
    """The task reads these published models, by the `model_type` of their config.json."""
    shares_encoder: bool = False
    """Whether its network takes an encoder stack as a third argument, as joint training needs."""

    @cached_property
    def data_type(self) -> Any:
        return _resolved(self.data)

    @cached_property
    def module_type(self) -> Any:
        return _resolved(self.module)

    @cached_property
    def predictor_type(self) -> Any:
        return _resolved(self.predictor)

    @cached_property
    def scorer_type(self) -> Any:
        return _resolved(self.scorer)

    @cached_property
    def config_type(self) -> Any:
        return _resolved(self.config) or self.module_type.config_type

    @cached_property
    def options_type(self) -> Any:
        return _resolved(self.options) or self.data_type.options_type

    @cached_property
    def network_type(self) -> Any:
        return _resolved(self.network) or self.predictor_type.network_type

    @cached_property
    def network_config_type(self) -> Any:
        return _resolved(self.network_config) or self.predictor_type.config_type

    @cached_property
    def description_type(self) -> Any:
        return _resolved(self.description) or self.predictor_type.description_type

    def scorer_for(self, description: Any) -> Any:
        return self.scorer_type.suited_to(description)

    def family(self, model_type: str) -> Any:
        return _resolved(self.families[model_type])

    @cached_property
    def plugin(self) -> Plugin | None:
        """Tells another process how to find a user's task. It is None for a built-in task."""
        return None if self.name in TASKS and find_task(self.name) is self else Plugin.of(self)

    @property
    def stored(self) -> dict[str, Any]:
        """Gives the keys that name this task in a config, a checkpoint or a saved model."""
        plugin = self.plugin
        return {"task": plugin.source if plugin else self.name, "task_sha256": plugin and plugin.sha256}

    def build_network(self, config: Any, description: Any, *shared: Any) -> Any:
        """Builds the task's network, or the one from `model.network`. `shared` is an encoder to build it around."""
        from torch import nn

        if config.network.source:
            return config.network.build(nn.Module, config, description, *shared)
        return self.network_type(config, description, *shared)

    def build_data(self, options: Any, seed: int = 0, inherited: Any = None) -> Any:
        data = self.data_type(options, seed, inherited)
        data.spec = self
        return data


def find_task(name: str, sha256: str | None = None) -> TaskSpec:
    """Finds a built-in task by its name, or a user's task by its source."""
    require(name in TASKS or "." in name, f"task must be one of {listing(TASKS)}, or FILE.py:SPEC, not {name!r}.")
    spec = Plugin(source=TASKS.get(name, name), sha256=sha256).find()
    require(isinstance(spec, TaskSpec), f"task: {name} is no TaskSpec.")
    if name not in TASKS:
        plugin = Plugin(source=name, sha256=sha256)
        source = f"{plugin.file.resolve()}:{plugin.symbol}" if plugin.file else name
        vars(spec)["plugin"] = Plugin(source=source, sha256=plugin.load().sha256)
    return spec


def built_in_tasks() -> list[TaskSpec]:
    return list(map(find_task, TASKS))


def code_in(settings: Mapping[str, Any]) -> dict[str, Plugin]:
    """Finds the user's code that nested settings name, by the key of its section, such as `task` or `model.loss`.

    The entries of a mixer pattern are `model.core.mixer-0` and so on.
    """

    def within(key: str, section: object) -> Iterator[tuple[str, Plugin]]:
        if isinstance(section, Mapping) and not key.endswith(".args"):
            if is_foreign(section.get("source")):
                yield key, Plugin(source=str(section["source"]), sha256=section.get("sha256"))
            hashes = dict(enumerate(entries(section.get("mixer_sha256"))))
            for number, mixer in enumerate(entries(section.get("mixer"))):
                if "." in str(mixer):
                    yield f"{key}.mixer-{number}", Plugin(source=str(mixer), sha256=hashes.get(number))
            for name, inner in section.items():
                yield from within(f"{key}.{name}", inner)

    task = Plugin(source=str(settings.get("task", "")), sha256=settings.get("task_sha256"))
    return ({"task": task} if "." in str(task.source) else {}) | dict(within("model", settings.get("model")))


def set_code(settings: dict[str, Any], key: str, source: str | None, sha256: str | None) -> None:
    """Sets the source and hash of the code that `code_in` lists under `key`, in place."""
    *parents, name = key.split(".")
    section = reduce(getitem, parents, settings)
    if key == "task":
        settings.update(task=source, task_sha256=sha256)
    elif name.startswith("mixer-"):
        number, mixers = int(name.removeprefix("mixer-")), entries(section["mixer"])
        hashes = [*entries(section.get("mixer_sha256")), *[None] * len(mixers)][: len(mixers)]
        mixers[number], hashes[number] = source, sha256
        section.update(mixer=source if isinstance(section["mixer"], str) else mixers, mixer_sha256=hashes)
    else:
        section[name].update(source=source, sha256=sha256)


def require_trust(settings: Mapping[str, Any], trust_code: bool) -> None:
    if not trust_code and (plugin := next(iter(code_in(settings).values()), None)):
        raise UntrustedCodeError(
            f"This model uses {plugin.source}, and loading it runs that code. "
            "If you trust it, add --trust_code, or trust_code=True in Python."
        )


def _resolved(part: Any) -> Any:
    return Plugin(source=part).find() if part and isinstance(part, str) else part
