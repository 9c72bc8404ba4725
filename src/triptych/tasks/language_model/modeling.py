"""Wraps the language model as a model of transformers. An export holds this file, with all that it imports."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from triptych._support.seeds import seeded_rng
from triptych.core import KeyValueCache
from triptych.nn.tokens import ControlTokens, Template
from triptych.registry import code_in, set_code
from triptych.tasks.language_model.model import LanguageModel, LanguageModelConfig, LanguageModelDescription


class TriptychConfig(PreTrainedConfig):
    """`model` holds Triptych's settings. `opening` lists the tokens before a document, and `seed` built the network."""

    model_type = "triptych"


class DecodingState:
    """Holds the mixers' own states. Rows that have equally much left padding share a cache, and never read it."""

    def __init__(self, starts: Tensor) -> None:
        self.starts, self.length = starts, 0
        self.caches = {start: KeyValueCache() for start in starts.unique().tolist()}

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, rows: Tensor) -> None:
        for start, cache in self.caches.items():
            is_own = self.starts == start
            cache.select((is_own.cumsum(0) - 1)[rows[is_own[rows]]])
        self.starts = self.starts[rows]


class TriptychForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config_class = TriptychConfig
    base_model_prefix = "network"
    _is_stateful = True
    """A recurrence cannot take tokens back, as assisted generation would ask."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.network = _network(config)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """The network has given its weights their starting values."""

    def get_input_embeddings(self) -> nn.Module:
        return self.network.embedding.tokens

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        labels: Tensor | None = None,
        use_cache: bool = False,
        logits_to_keep: int = 0,
        return_dict: bool = True,
    ) -> Any:
        """With `past_key_values`, `input_ids` are the tokens that follow those which it has seen."""
        is_continued = isinstance(past_key_values, DecodingState)
        state = past_key_values if is_continued else DecodingState(_starts(input_ids, attention_mask))
        table, keeps_state = self.network.output_table, use_cache or is_continued
        features = table.new_zeros(*input_ids.shape, table.shape[1])
        for start, cache in state.caches.items():
            rows, first = state.starts == start, max(0, start - state.length)
            found = self.network.features(input_ids[rows, first:], cache if keeps_state else None)
            features[rows, first:] = found.to(features.dtype)
        state.length += input_ids.shape[1]
        logits = F.linear(features[:, -logits_to_keep:], table)
        loss: Any = None if labels is None else F.cross_entropy(logits[:, :-1].float().mT, labels[:, 1:])
        output = CausalLMOutputWithPast(loss, logits, state if keeps_state else None)  # type: ignore[arg-type]
        return output if return_dict else output.to_tuple()

    def prepare_inputs_for_generation(  # type: ignore[override]
        self, input_ids: Tensor, past_key_values: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        # `generate` starts with an empty cache of its own kind, and then passes on what `forward` has returned.
        state = past_key_values if isinstance(past_key_values, DecodingState) else None
        passed = {key: own for key, own in kwargs.items() if key in ("attention_mask", "use_cache", "logits_to_keep")}
        return {"input_ids": input_ids[:, state.length if state else 0 :], "past_key_values": state, **passed}


def _starts(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """Returns each row's first real place. Padding on the right needs no care, since the model is causal."""
    real = torch.ones_like(tokens) if mask is None else mask.long()
    if (F.pad(real, (1, 0)).diff().clamp(min=0).sum(1) > 1).any():
        raise ValueError("attention_mask may hide only the start and the end of a row: to generate, pad on the left.")
    return real.argmax(1)


def _network(config: Any) -> Any:
    settings = copy.deepcopy({"model": config.model})
    for key, plugin in code_in(settings).items():  # The user's classes are modules beside this one.
        set_code(settings, key, f"{__package__}.{plugin.source}", None)
    own = LanguageModelConfig(**settings["model"])
    ids = config.pad_token_id, config.bos_token_id, config.eos_token_id
    data = LanguageModelDescription(
        vocabulary_size=config.vocab_size,
        max_length=config.max_position_embeddings,
        text_columns=[],
        control=ControlTokens(*ids, template=Template(before=tuple(config.opening))),
    )
    # transformers builds on the meta device, which would lose whatever a layer computes or draws and does not save.
    with torch.device("cpu"), seeded_rng(config.seed):
        network = own.network.build(nn.Module, own, data) if own.network.source else LanguageModel(own, data)
    for part in network.modules():  # It also clears every buffer that is not saved.
        for name, buffer in list(part.named_buffers(recurse=False)):
            part.register_buffer(name, buffer, persistent=True)
    return network
