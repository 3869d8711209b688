"""Weights files: the native format, and conversion of published checkpoints."""
