"""Stand-ins that let the code for GPU kernels run on a CPU."""

import inspect
import json
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager

import pytest
import torch

from tests.support.commands import HUNG, ROOT


def import_library():
    with warnings.catch_warnings(action="ignore"):  # It warns that there is no GPU.
        pytest.importorskip("triton")
        return pytest.importorskip("fla.ops")


def naive_kernels():
    """Gives the library's own naive forms, behind the signatures and the refusals of its kernels."""
    library = import_library()
    from fla.ops.delta_rule.naive import delta_rule_recurrence
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule
    from fla.ops.gla.naive import naive_recurrent_gla
    from fla.ops.kda.naive import naive_recurrent_kda
    from fla.ops.simple_gla.naive import naive_recurrent_simple_gla

    def simple_gla(q, k, v, g=None, **rest):
        return naive_recurrent_simple_gla(q, k, v, torch.zeros(q.shape[:3]) if g is None else g, **rest)

    # These two naive forms always scale by width^-½.
    def gla(q, k, v, g, scale, **rest):
        assert g.shape == q.shape
        return naive_recurrent_gla(q.float() * scale * q.shape[-1] ** 0.5, k, v, g, **rest)

    def delta_rule(q, k, v, beta, scale, **rest):
        assert q.dtype != torch.float32
        heads_first = (x.transpose(1, 2) for x in (q.float() * scale * q.shape[-1] ** 0.5, k, v, beta))
        output, memory = delta_rule_recurrence(*heads_first, **rest)
        return output.transpose(1, 2), memory

    def behind(kernel, naive):
        def call(*arguments, **named):
            given = inspect.signature(kernel).bind(*arguments, **named).arguments
            assert "kwargs" not in given, "The kernel would ignore an argument."
            assert given["q"].dtype == given["k"].dtype == given["v"].dtype
            assert given["initial_state"].dtype == torch.float32
            output, memory = naive(**given)
            return output.to(given["q"].dtype), memory

        return call

    forms = {
        "chunk_simple_gla": simple_gla,
        "chunk_gla": gla,
        "chunk_delta_rule": delta_rule,
        "chunk_gated_delta_rule": naive_recurrent_gated_delta_rule,
        "chunk_kda": naive_recurrent_kda,
    }
    return {name: behind(getattr(library, name), naive) for name, naive in forms.items()}


@contextmanager
def training_flex_attention():
    """torch traces and differentiates FlexAttention as on a GPU, and then runs its unfused reference form."""
    from torch.nn.attention import flex_attention

    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance(force_backend="aot_eager"):
        patch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
        yield


def printed_by(module, *arguments):
    """Runs a module in a process of its own, since it changes torch or Triton for good, and reads its JSON."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "FLA_CACHE_RESULTS": "0", "PYTHONPATH": str(ROOT / "src")}
    command = [sys.executable, "-m", f"tests.support.{module}", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=HUNG, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def wrong_gradient(x, factor=1.2):
    """Has the value of `x`, and `factor` times its gradient."""
    return x + (factor - 1) * (x - x.detach())
