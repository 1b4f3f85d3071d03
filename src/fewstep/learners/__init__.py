"""How a model adapts, written for one task."""
