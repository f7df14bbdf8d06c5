"""Training: automatic config values, the trainer, its hooks and its checkpoints."""
