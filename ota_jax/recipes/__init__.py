"""Recipes: everything that determines a run, except its data."""
