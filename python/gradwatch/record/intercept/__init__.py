"""The ways into PyTorch: the function mode, and wrappers for what a mode cannot see."""
