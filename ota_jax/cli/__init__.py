"""The `ota-jax` command. Each subcommand parses, calls the library, and prints."""
