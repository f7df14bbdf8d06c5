"""Run directories, checkpoint files, ONNX metadata and their format migrations."""
