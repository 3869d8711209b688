"""Configuration, serialization, dtypes, bucketing and sharding."""
