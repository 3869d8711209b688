"""The base classes of detectors, and one package per family."""
