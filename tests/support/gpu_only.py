"""Checks classes that refuse a CPU, beside a simulated second device, and prints the findings as JSON."""

import json
from functools import partial

from benchmarks.gpu.own_mixer import Leaking, RunningMean, findings, refuse_cpu
from triptych.core import CoreConfig
from triptych.core.steps import SoftmaxAttention


class Forgetful(RunningMean):
    def forward(self, x, visibility, *, state=None):
        return super().forward(x, visibility)


class Step(SoftmaxAttention):
    def forward(self, query, key, value, visibility):
        refuse_cpu(query)
        return super().forward(query, key, value, visibility)


if __name__ == "__main__":
    import tests.support.second_device  # noqa: F401

    check = partial(findings, length=32)
    everything = CoreConfig(width=32, heads=4, window=4, positions="alibi", backend="explicit")
    results = {found.__name__: check(found) for found in (RunningMean, Leaking, Forgetful)}
    print(json.dumps(results | {"Step": check(Step, core=everything), "cpu": check(RunningMean, device="cpu")}))
