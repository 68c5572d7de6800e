"""Starting a command as a shell would."""

import errno
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence

_HEAD_BYTES = 256  # as much as the kernel reads


def start_command(command: Sequence[str], environ: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    """A script without a `#!` line is run by /bin/sh. Raises OSError if it cannot start."""
    try:
        return subprocess.Popen(command, env=environ, close_fds=False)
    except OSError as error:
        path = shutil.which(command[0], path=environ.get("PATH"))
        if path is None:
            raise
        with open(path, "rb") as file:
            first_line = file.readline(_HEAD_BYTES)
        if error.errno == errno.ENOEXEC and b"\0" not in first_line:
            script = ["/bin/sh", "--", path, *command[1:]]
            return subprocess.Popen(script, env=environ, close_fds=False)
        if error.errno == errno.ENOENT and first_line.startswith(b"#!"):
            raise FileNotFoundError(errno.ENOENT, _missing_interpreter(first_line)) from None
        raise


def _missing_interpreter(first_line: bytes) -> str:
    """The kernel's "No such file" would seem to be about the script."""
    if first_line.endswith(b"\r\n"):
        return "its lines end as on Windows. Convert them, as with dos2unix"
    return f"its interpreter, {os.fsdecode(first_line[2:].strip())}, does not exist"
