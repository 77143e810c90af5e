"""The command line."""

from gradwatch.hosts.cli.run import main

__all__ = ["main"]
