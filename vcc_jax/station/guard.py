"""Who may talk to the station. Images are patient data, and any web page can send requests to localhost."""

import hmac
import ipaddress
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from flask import abort, redirect, request
from werkzeug.wrappers import Response

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


@dataclass(frozen=True)
class Guard:
    host: str = "127.0.0.1"
    token: str | None = None
    other_hosts: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not (self.token or is_loopback(self.host)):
            raise ValueError("A station beyond loopback needs a token.")

    def check(self) -> Response | None:
        """Runs before every request."""
        if not self._is_own_name(request.headers.get("Host", "")):
            abort(403, "This is not the station's address. Start it with --allow-host to add a name.")
        # A link from elsewhere may open the page, which shows nothing until its own script asks.
        is_link = request.path == "/" and request.headers.get("Sec-Fetch-Dest") == "document"
        is_own_site = request.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin") or is_link
        own_origins = (None, f"http://{request.host}", f"https://{request.host}")
        if not is_own_site or request.headers.get("Origin") not in own_origins:
            abort(403, "Requests from other sites are refused.")
        return self._check_token(self.token) if self.token else None

    def _is_own_name(self, header: str) -> bool:
        """A name that someone else's DNS points at this machine must not pass."""
        try:
            name = urlsplit(f"//{header}").hostname or ""
        except ValueError:
            return False
        if is_loopback(name) or name in [host.lower() for host in self.other_hosts]:
            return "@" not in header
        own = (self.host.lower(), socket.gethostname().lower())
        return not is_loopback(self.host) and (name in own or _address(name) is not None)

    def _check_token(self, token: str) -> Response | None:
        # Browsers share cookies between the ports of a host.
        cookie = f"vcc-station-{request.environ['SERVER_PORT']}"
        given = request.args.get("token") or request.cookies.get(cookie, "")
        if not hmac.compare_digest(given.encode(), token.encode()):
            abort(401, "Open the address that `vcc read` printed, with its token.")
        if request.path != "/" or "token" not in request.args:
            return None
        response = redirect("/")  # Takes the token out of the address bar.
        response.set_cookie(cookie, token, httponly=True, samesite="Lax")
        return response


def add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    return response
