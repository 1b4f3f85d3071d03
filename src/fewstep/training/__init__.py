"""The outer loop, evaluation and checkpoints."""
