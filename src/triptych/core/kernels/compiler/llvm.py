"""Imports llvmlite. The core's copy in an export for transformers may lack it, and then runs the plain forms."""


class _Missing:
    """Lets the compiler's modules be imported, which name LLVM's types in their constants and base classes."""

    def __getattr__(self, name: str) -> type:
        return type(name, (), {"__init__": lambda *_: None})


try:
    from llvmlite import ir
except ImportError:
    ir = _Missing()

IS_INSTALLED = not isinstance(ir, _Missing)
