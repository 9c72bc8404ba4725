"""Where a module's weights start: at random, or from `model.pretrained`."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from triptych.data.loader import Batch
from triptych.errors import require
from triptych.storage.model_folder import StoredModel
from triptych.training.fine_tuning import fitting_weights, freeze, may_be_new, new_parts, passing_convolutions
from triptych.training.lora import add_adapters, digest_of
from triptych.training.stored_module import StoredData

_POSITIONS = "embedding.positions.table"


class Start:
    """A task subclasses it to fit pretrained weights to new data, or to measure its data before the first step."""

    def __init__(self, module: Any, data: Any) -> None:
        self.module, config, origin = module, module.config, data.inherited
        self.is_pretrained = bool(getattr(config, "pretrained", None))
        self.new_parts: list[str] = [*getattr(data, "new_parts", ())]
        """Patterns for the weights that `model.core` brings into a pretrained model."""
        if isinstance(origin, StoredModel):
            self.new_parts = new_parts(origin.config.core, config.core)
        self.family: str | None = getattr(origin, "family", None)
        self.revisions: dict[str, str] = getattr(origin, "revisions", {})
        self.trained_on: Path | None = getattr(data, "trained_on", None)
        self.summary = ""
        """A sentence on the pretrained weights, if there are any."""
        self.is_validated = False
        """Whether the starting weights already answer, and so may turn out to be the best."""
        self.facts: dict[str, Any] = {}
        """What results.json says of the start."""
        self.untrained: list[str] = []
        """The names of the weights that `model.pretrained` did not bring."""
        self.base_digest: str | None = None
        """Under LoRA, a hash of the weights that checkpoints leave out."""

    def choose_what_trains(self, network: nn.Module) -> None:
        config = self.module.config
        require(config.pretrained or config.frozen_layers is None, "model.frozen_layers needs model.pretrained.")
        require(config.pretrained or not config.lora.rank, "model.lora.rank needs model.pretrained.")
        freeze(network, config.frozen_layers, self.new_parts)
        if config.lora.rank:
            add_adapters(network, config.lora, partial(may_be_new, parts=self.new_parts))

    def load(self, data: Any, *, is_given: bool) -> None:
        """Puts any pretrained weights into the module's network. `is_given` says that the caller built that network."""
        config, origin = self.module.config, data.inherited
        require(
            not config.pretrained or origin or isinstance(data, StoredData),
            "With model.pretrained, the data must be prepared as that model's was: take it from triptych.build.",
        )
        if is_given:
            self.choose_what_trains(self.module.network)
        if isinstance(origin, StoredModel) and origin.read_weights:
            self._load(origin.read_weights(), origin.description)

    def _load(self, weights: dict[str, Tensor], origin: Any) -> None:
        config, network = self.module.config, self.module.network
        fresh = network.state_dict()
        if _POSITIONS in weights and _POSITIONS in fresh:
            weights[_POSITIONS] = self.fit_positions(weights[_POSITIONS], len(fresh[_POSITIONS]))
        adapted = self.adapt_weights(weights, origin)
        may_grow = bool(config.network.source or config.core.feedforward_layer.source)
        weights = fitting_weights(str(config.pretrained), weights, fresh, self.new_parts, may_grow=may_grow)
        self.untrained = sorted(fresh.keys() - weights.keys())
        if not next(network.parameters()).is_meta:
            network.load_state_dict(weights | passing_convolutions(network, weights), strict=False)
            if config.lora.rank:
                self.base_digest = digest_of({name: fresh[name] for name in self.frozen_weights()})
                self.module.strict_loading = False
        self.summary = f"Starting from {config.pretrained}{adapted}. {self._rates()}"

    def _rates(self) -> str:
        config = self.module.config
        if config.lora.rank:
            rate = f"are frozen, and adapters learn at up to {config.optimizer.lr:g}"
        elif config.frozen_layers == "all":
            rate = "are frozen"
        else:
            rate = f"learn at a rate of up to {config.optimizer.pretrained_rate:g} (model.optimizer.pretrained_lr)"
        return f"Its weights {rate}." + f" The new parts learn at up to {config.optimizer.lr:g}." * bool(self.new_parts)

    def frozen_weights(self) -> list[str]:
        return [name for name, weight in self.module.network.named_parameters() if not weight.requires_grad]

    # What a task may override.

    def adapt_weights(self, weights: dict[str, Tensor], origin: Any) -> str:
        """Changes pretrained weights in place to fit this data, and returns a clause that says how."""
        return ""

    def fit_positions(self, table: Tensor, count: int) -> Tensor:
        """Resizes a pretrained table of learned positions to `count` rows."""
        return table[:count]

    def setup(self, stage: str, data: Any) -> None:
        """Runs before the weights are averaged or sharded. `data` is None under a DataLoader of the user's."""

    def on_train_start(self, data: Any) -> None:
        """Runs once a resumed run has its weights."""

    def better_preset(self) -> str | None:
        """Names a preset that would likely score higher on this data, if there is one."""
        return None

    @property
    def knows_features(self) -> bool:
        """Whether all but the head is frozen, and its outputs for the training split have been computed once."""
        return False

    def known_outputs(self, batch: Batch) -> Tensor | None:
        """Gives the network's outputs from those features, if it has them."""
        return None

    def records(self, scorer: Any, batch: Batch) -> list[Any]:
        """Scores a batch of held-out examples."""
        return scorer.records(batch["examples"])
