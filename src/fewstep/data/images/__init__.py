"""Labelled images: finding their files, decoding them, and drawing them for tasks."""
