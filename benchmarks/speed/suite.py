"""Each benchmark, and the functions that run its contenders."""

from typing import NamedTuple


class Benchmark(NamedTuple):
    peer: str
    unit: str
    data: str | None
    """Its folder under --data."""
    preparation: str
    prepare: str
    contenders: dict[str, str]
    """The first is Triptych, and its lead over the second is the benchmark's ratio."""
    steps: int = 0


_TRAINING = (
    "making batches, and finding the peer's best settings",
    "training.prepare",
    {
        "triptych": "training.command",
        "peer at its best": "training_peers.best",
        "bare loop": "training.bare_loop",
        "peer as documented": "training_peers.documented",
    },
)

_EXPORTING = "training or fetching the model, which takes minutes the first time, and exporting it"
_EXPORT = {"triptych": "engines.exported", "the original": "engines.original"}

SUITE = {
    "translation_training": Benchmark("transformers' Marian", "tokens", "multi30k", *_TRAINING, steps=40),
    "document_training": Benchmark("transformers' BERT", "tokens", "imdb", *_TRAINING, steps=15),
    "vit_training": Benchmark("timm", "images", None, *_TRAINING, steps=20),
    "llama_training": Benchmark("transformers' Llama", "tokens", None, *_TRAINING, steps=10),
    "minilm_training": Benchmark("transformers' BERT", "tokens", "imdb", *_TRAINING, steps=10),
    "beam_search": Benchmark(
        "transformers' generate",
        "sentences",
        "multi30k",
        "training a translator, which takes minutes the first time, and converting it",
        "decoding.prepare_beam_search",
        {
            "triptych": "decoding.beam_search",
            "peer at its best": "beam_peers.best",
            "CTranslate2": "beam_peers.ctranslate2",
            "peer as documented": "beam_peers.documented",
        },
    ),
    "gpt2_generation": Benchmark(
        "transformers' generate",
        "tokens",
        None,
        "fetching GPT-2, and finding the peer's best settings",
        "gpt2_peer.prepare",
        {
            "triptych": "decoding.gpt2_generation",
            "peer at its best": "gpt2_peer.best",
            "peer as documented": "gpt2_peer.documented",
        },
    ),
    "translation_export": Benchmark(
        "CTranslate2 in int8", "sentences", "multi30k", _EXPORTING, "engines.prepare_translator", _EXPORT
    ),
    "smollm2_export": Benchmark(
        "CTranslate2 in int8", "tokens", None, _EXPORTING, "engines.prepare_language_model", _EXPORT
    ),
    "minilm_export": Benchmark(
        "ONNX Runtime in int8", "texts", "clinc150/10-shot", _EXPORTING, "engines.prepare_classifier", _EXPORT
    ),
}
TRAINING = [name for name, benchmark in SUITE.items() if benchmark.steps]
