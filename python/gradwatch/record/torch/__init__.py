"""Every private or version-dependent call into PyTorch, and what each op does."""
