"""The command line. Each command imports what it needs, so that the daemon stays small."""

from gpumond.cli import reporting as reporting  # it adds its commands
from gpumond.cli.commands import main as main
