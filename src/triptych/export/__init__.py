"""Exports models to other libraries: transformers, ONNX Runtime and CTranslate2."""
