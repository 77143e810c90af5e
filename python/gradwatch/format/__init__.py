"""The report's format: its types, and reading and writing it."""
