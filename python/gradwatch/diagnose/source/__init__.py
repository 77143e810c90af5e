"""The user's source: its expressions, its names, and edits to it."""
