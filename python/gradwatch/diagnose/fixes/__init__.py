"""The rewrites that causes share."""
