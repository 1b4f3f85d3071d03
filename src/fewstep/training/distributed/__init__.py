"""Sharing training and evaluation among processes, with the result that one process would give."""
