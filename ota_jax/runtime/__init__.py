"""Process settings, console output and storage."""
