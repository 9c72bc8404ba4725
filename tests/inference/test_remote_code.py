"""An export that carries its own code is held against the model that it came from."""

import json
import subprocess
import sys

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from tests.support import tiny
from tests.support.commands import HUNG, ROOT, refusal, triptych
from triptych import load
from triptych._support.seeds import seeded_rng
from triptych.core import CoreConfig
from triptych.core.mixers import MIXERS
from triptych.data.tokenizer import Tokenizer
from triptych.nn.sampling import SamplingConfig
from triptych.tasks.language_model import SPEC
from triptych.tasks.language_model.model import LanguageModel, LanguageModelConfig, LanguageModelDescription
from triptych.tasks.language_model.predictor import LanguagePredictor

PROMPTS = ["one two", "a longer prompt", "six", "ten"]
OWN = """
import torch
import triptych
from triptych.core.mixers import delta

class Mine(delta.DeltaNet):
    def __init__(self, core, kind, layer):
        super().__init__(core, kind, layer)
        self.drawn = torch.rand(core.width)

    def forward(self, x, visibility, *, state=None):
        triptych.log_scalar("size", x.abs().mean())
        return super().forward(x * self.drawn, visibility, state=state)
"""


def saved(folder, **core):
    config = LanguageModelConfig(core=CoreConfig(**{"width": 8, "heads": 2, "layers": 2} | core))
    description = LanguageModelDescription(vocabulary_size=259, max_length=32, text_columns=[])
    with seeded_rng(0):
        network = tiny.scrambled(LanguageModel(config, description))
    LanguagePredictor(SPEC, network, config, description, Tokenizer.of_units()).save(folder / "ours")
    return "export", folder / "ours", folder / "theirs", "--format=transformers", "--trust_code"


@torch.no_grad()
def check_without_triptych(*folders):
    script = ROOT / "tests" / "support" / "without_triptych.py"
    command = [sys.executable, "-P", script, json.dumps(PROMPTS), *(folder / "theirs" for folder in folders)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=HUNG)
    assert done.returncode == 0, done.stderr
    for folder, found in zip(folders, map(json.loads, done.stdout.splitlines()), strict=True):
        ours = load(folder / "ours", trust_code=True)
        prompts = ours.encode(PROMPTS)
        for prompt, logits in zip(prompts, found["logits"], strict=True):
            assert_close(torch.tensor(logits), ours.network(torch.tensor([prompt]))[0], atol=1e-4, rtol=1e-4)
        written = ours.generate(dict(enumerate(prompts)), SamplingConfig(max_new_tokens=5))
        assert found["greedy"] == [own.tokens for own in written.values()]
        assert found["beams"] == found["beams without state"]


@pytest.mark.slow
def test_a_users_mixer_runs_where_triptych_is_not_installed(tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    command = saved(tmp_path, mixer=[f"{tmp_path / 'mine.py'}:Mine", "softmax"], short_convolution=2)
    assert "trust_remote_code=True" in triptych(*command).err
    (tmp_path / "mine.py").unlink()
    assert "trust_remote_code=True" in (tmp_path / "theirs" / "README.md").read_text()
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in (tmp_path / "theirs").iterdir())
    check_without_triptych(tmp_path)
    assert "is for transformers alone" in refusal("predict", tmp_path / "theirs", stdin="one")


@pytest.mark.slow
def test_so_does_every_built_in_mixer(tmp_path):
    cores = {"all": {"mixer": list(MIXERS), "layers": len(MIXERS), "positions": "learned"}}
    cores |= {"alibi": {"positions": "alibi"}, "window": {"positions": "rotary", "window": 3}}
    # These are Qwen2's settings, beside which transformers would misread our tokenizer.
    cores["qwen2"] = {"positions": "rotary", "norm": "rms", "activation": "swiglu", "bias": False, "qkv_bias": True}
    for name, core in cores.items():
        triptych(*saved(tmp_path / name, **core))
    check_without_triptych(*(tmp_path / name for name in cores))


@pytest.mark.slow
def test_it_trains_and_serves_a_pipeline_beside_triptych(tmp_path):
    triptych(*saved(tmp_path, mixer="gated_delta"))
    ours, pipeline = (
        load(tmp_path / "ours"),
        hf.pipeline("text-generation", tmp_path / "theirs", trust_remote_code=True),
    )
    (found,) = pipeline("one", max_new_tokens=4, do_sample=False, return_tensors=True)
    assert (
        found["generated_token_ids"][3:]
        == ours.generate({0: ours.encode(["one"])[0]}, SamplingConfig(max_new_tokens=4))[0].tokens
    )
    tokens = torch.randint(3, 259, (2, 20))
    pipeline.model(tokens, labels=tokens).loss.backward()
    torch.nn.functional.cross_entropy(ours.network(tokens)[:, :-1].mT, tokens[:, 1:]).backward()
    for theirs, own in zip(pipeline.model.parameters(), ours.network.parameters(), strict=True):
        assert_close(theirs.grad, own.grad, atol=1e-5, rtol=1e-3)
    with pytest.raises(ValueError, match="only the start and the end"):
        pipeline.model(tokens[:1, :3], attention_mask=torch.tensor([[1, 0, 1]]))


@pytest.mark.parametrize(
    ("line", "cause"), [("import helper", "put its code in one file"), ("LOAD = triptych.load", "does not run apart")]
)
def test_code_that_cannot_be_carried_is_refused(tmp_path, monkeypatch, line, cause):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "helper.py").write_text("")
    (tmp_path / "mine.py").write_text(OWN + line)
    assert cause in refusal(*saved(tmp_path, mixer=f"{tmp_path / 'mine.py'}:Mine"))
    assert not (tmp_path / "theirs").exists()
