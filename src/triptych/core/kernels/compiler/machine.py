"""Compiles LLVM's text to machine code, keeps that in the cache, and runs it on torch's own threads."""

import contextlib
import ctypes
import hashlib
import importlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from triptych._support.atomic import replacing
from triptych._support.places import cache_root

ENTRY = "triptych_kernel"
"""Every kernel is a C function of this name, which takes a range of items and the address of its arguments."""
_VERSION = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).hexdigest()
"""Any change to the kernels' code compiles them again."""


@cache
def _llvm() -> Any:
    binding = importlib.import_module("llvmlite.binding")  # It takes time and memory that a GPU need not spend.
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@cache
def processor() -> tuple[str, str]:
    """Returns the CPU's name and its features, as LLVM spells them."""
    return _llvm().get_host_cpu_name(), _llvm().get_host_cpu_features().flatten()


@cache
def has(feature: str) -> bool:
    return f"+{feature}" in processor()[1].split(",")


def register_floats() -> int:
    """Returns how many floats the CPU's vector registers hold together."""
    return 32 * 16 if has("avx512f") else 16 * 8


def _target() -> Any:
    name, features = processor()
    return _llvm().Target.from_default_triple().create_target_machine(name, features, opt=2, jit=True)


_engines: list[Any] = []
"""An engine owns its kernel's code, so none is ever freed."""


def load(name: str, source: Callable[[], str]) -> int:
    """Returns the address of the compiled kernel. `name` must tell it from every other that this package can write."""
    llvm = _llvm()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())
    engine.add_object_file(llvm.ObjectFileRef.from_data(_cached(name, source)))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address(ENTRY)


def _cached(name: str, source: Callable[[], str]) -> bytes:
    """Compiles a kernel once for each kind of CPU. A damaged file would crash the process, so each has a checksum."""
    identity = repr((name, _VERSION, processor(), _llvm().get_default_triple(), _llvm().llvm_version_info))
    path = cache_root() / "kernels" / hashlib.sha256(identity.encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    code = _compile(source())
    with contextlib.suppress(OSError):  # Without a cache that can be written, each process compiles for itself.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(code).digest() + code)
    return code


def _compile(source: str) -> bytes:
    llvm, target = _llvm(), _target()
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    # A kernel says itself what is a vector and what is unrolled.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(target, tuning)
    passes.getModulePassManager().run(module, passes)
    return target.emit_object(module)


@cache
def parallel_for() -> Callable[[int, int, int, int, bytes], int]:
    """Returns `torch_parallel_for`, of torch's stable C interface. A second pool of threads would fight torch's."""
    libraries = (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*")
    library = next(path for path in libraries if path.suffix in (".so", ".dylib", ".dll"))
    function = ctypes.CDLL(str(library)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]
    return function
