"""Losses of one image, given its assignment."""
