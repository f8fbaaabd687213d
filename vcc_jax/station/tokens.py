"""The secret in the station's address, which outlasts a restart."""

import hashlib
import secrets
from pathlib import Path

from vcc_jax.files import cache_folder, write_atomically


def lasting_token(folder: Path, secret: str, renew: bool) -> str:
    """It lies where only this user can read it, and not among the readings, which are handed on."""
    name = hashlib.sha256(ascii((str(folder.resolve()), secret)).encode()).hexdigest()[:32]
    path = cache_folder("tokens") / name
    token = path.read_text() if path.is_file() and not renew else ""
    if not token:
        token = secrets.token_urlsafe(24)
        write_atomically(path, token)
    return token
