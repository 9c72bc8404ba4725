"""Holds the uses of the compiler's private API. They are apart from `private_api`, which imports Lightning."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def compiling_a_kernel(most_graphs: int) -> Iterator[None]:
    """Allows a function many graphs, and compiles Python's floats as constants.

    With a symbolic float in a score_mod, torch 2.14 can lose the gradient of a tensor that the function captures.
    """
    from torch._dynamo import config

    with config.patch(recompile_limit=most_graphs, specialize_float=True):
        yield


def is_compilers_error(error: Exception) -> bool:
    from torch._dynamo import exc

    return isinstance(error, exc.TorchDynamoException | exc.FailOnRecompileLimitHit)
