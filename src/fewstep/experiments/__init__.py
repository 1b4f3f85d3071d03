"""Recipes, and what the commands do."""
