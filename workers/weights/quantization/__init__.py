"""Quantized checkpoints: one description of a weight, and one reader for each format."""
