"""Exports a model as one ONNX file, and verifies the file."""
