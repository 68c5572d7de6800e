"""Opening the port."""

import errno
import os
import socket

from gpumond.model.errors import GpumondError

_ADVICE = {
    errno.EADDRINUSE: "another program has that port. Stop it, or change --prometheus",
    errno.EADDRNOTAVAIL: "that is no address of this machine. Change --prometheus",
    errno.EACCES: "ports below 1024 need privileges. Change --prometheus",
}


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except (socket.gaierror, UnicodeError):
        cause = "there is no such host. Change --prometheus"
    except OSError as error:
        cause = _ADVICE.get(error.errno or 0) or os.strerror(error.errno or 0)
    except ValueError:
        cause = "this machine has no IPv6. Change --prometheus"
    raise GpumondError(f"Cannot serve metrics on {_authority(host, port)}: {cause}.")


def metrics_url(listener: socket.socket) -> str:
    return f"http://{_authority(*listener.getsockname()[:2])}/metrics"


def _authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
