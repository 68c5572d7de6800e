"""The command line. Each command imports what it needs, so that the daemon stays small."""

from gpumond.cli import reporting
from gpumond.cli.commands import main

for _command in reporting.COMMANDS:
    main.add_command(_command)

__all__ = ["main"]
