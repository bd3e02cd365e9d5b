"""The `manyrank` command."""

from manyrank.cli.commands import main

__all__ = ["main"]
