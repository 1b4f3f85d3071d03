"""Gradient in, gradient out. One method a file."""
