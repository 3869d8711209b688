"""Solvers of the linear sum assignment problem: exact one-to-one matching."""
