"""The `manyrank` command."""

from manyrank.cli.commands import examine, execute, libdir, main, parity, run

__all__ = ["examine", "execute", "libdir", "main", "parity", "run"]
