"""Code that backward runs again, as a checkpoint does, and whether it repeats its forward pass."""
