"""A backward pass, what it read, and why it failed."""
