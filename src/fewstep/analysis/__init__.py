"""Diagnosing a learner, and comparing methods."""
