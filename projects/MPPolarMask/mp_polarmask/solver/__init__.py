"""The optimizer: parameter groups, gradient clipping and Muon."""
