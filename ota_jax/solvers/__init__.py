"""Matching, selection and optimal transport solvers that operate on plain arrays."""
