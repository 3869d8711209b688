"""One assigner per paper."""
