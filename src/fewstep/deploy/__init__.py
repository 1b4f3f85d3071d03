"""The adapted model: what it reads, its file, and its exports."""
