"""Posting to the webhook. Its URL is a secret, so no error from here quotes any of it."""

import base64
import email.utils
import http.client
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass

from gpumond.model.version import __version__

_RETRYABLE = (408, 429, *range(500, 600))


@dataclass(frozen=True)
class PostFailure:
    cause: str
    retryable: bool = True
    retry_after_s: float = 0.0


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A handler that refuses redirects. urllib would follow with a GET, and lose the message."""

    def redirect_request(self, *arguments: object, **options: object) -> None:
        return None


class Endpoint:
    def __init__(self, url: str, timeout_s: float = 10.0) -> None:
        parts = urllib.parse.urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=host).geturl()
        self._timeout_s = timeout_s
        self._opener = urllib.request.build_opener(_NoRedirects)
        self._headers = {"Content-Type": "application/json", "User-Agent": f"gpumond/{__version__}"}
        if login:
            token = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            self._headers["Authorization"] = f"Basic {token}"

    def post(self, body: bytes) -> PostFailure | None:
        try:
            request = urllib.request.Request(self._url, body, self._headers)
            self._opener.open(request, timeout=self._timeout_s).close()
        except urllib.error.HTTPError as error:
            error.close()
            wait_s = _seconds_until(error.headers.get("Retry-After", ""))
            return PostFailure(f"it answers HTTP {error.code}", error.code in _RETRYABLE, wait_s)
        except urllib.error.URLError as error:
            return PostFailure(_cause(error.reason))
        except (OSError, ValueError, http.client.HTTPException) as error:
            return PostFailure(_cause(error))
        return None


def _cause(error: object) -> str:
    """Never the error's own text, which may quote the URL or what the server said."""
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, ssl.SSLError):
        return f"TLS fails with {error.reason}"
    return getattr(error, "strerror", None) or type(error).__name__


def _seconds_until(retry_after: str) -> float:
    """The header holds either seconds or a date."""
    if retry_after.strip().isdecimal():
        return float(retry_after)
    try:
        date = email.utils.parsedate_tz(retry_after)
        return email.utils.mktime_tz(date) - time.time() if date else 0.0
    except (OverflowError, ValueError):
        return 0.0
