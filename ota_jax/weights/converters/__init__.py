"""Converters for published checkpoints, one module per architecture."""
