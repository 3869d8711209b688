"""Command output: terminal tables and self-contained HTML reports."""
