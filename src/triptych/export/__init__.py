"""Models for other libraries: transformers, ONNX Runtime and CTranslate2."""
