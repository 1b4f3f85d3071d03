"""Texts in classes."""
