"""The command line. Each command imports what it needs, so that the daemon stays small."""

from gpumond.cli.commands import main

__all__ = ["main"]
