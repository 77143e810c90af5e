"""Nodes and saved tensors, built from the log on demand, and the writes that reach them."""
