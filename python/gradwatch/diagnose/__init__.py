"""Trace to findings, causes and fixes. Nothing here imports torch."""
