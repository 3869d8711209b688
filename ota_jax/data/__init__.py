"""From annotation files to padded batches."""
