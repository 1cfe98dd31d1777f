"""The API key, and the addresses that need one."""

import ipaddress
import os
from urllib.parse import urlsplit

from seesay.errors import SeesayError


def read_api_key() -> str | None:
    return os.environ.get("SEESAY_API_KEY", "").strip() or None


def key_headers() -> dict[str, str]:
    """What a client with this environment sends."""
    return {"Authorization": f"Bearer {key}"} if (key := read_api_key()) else {}


def require_key_beyond_loopback(host: str | None, api_key: str | None) -> None:
    if not api_key and not _is_loopback(host or ""):
        raise SeesayError(f"other machines can reach {host}: set SEESAY_API_KEY to serve on it")


def names_this_machine(host_header: str) -> bool:
    """A web page can point a name of its own at 127.0.0.1, but not an address or `localhost`."""
    try:
        name = urlsplit(f"//{host_header}").hostname or "localhost"  # HTTP/1.0 may send none
        return f".{name.rstrip('.')}".endswith(".localhost") or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
