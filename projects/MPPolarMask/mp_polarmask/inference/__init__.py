"""Inference with a trained model: `Predictor`, its backends, tiling and tracking."""
