"""Headless Firefox, driven through its Marionette protocol: JSON with a length before it."""

import contextlib
import json
import shutil
import socket
import subprocess
import time

import pytest

PREFERENCES = {
    "marionette.port": 0,  # Firefox picks one, and writes it into the profile.
    "network.dns.disabled": True,  # It reaches nothing but the station.
    "network.proxy.type": 0,
}
KEYS = {"Enter": "\ue007", "Tab": "\ue004"}


def waiting_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


class Firefox:
    def __init__(self, stream):
        self._stream = stream
        self._receive()
        self.command("NewSession")

    def _receive(self):
        length = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(length)))

    def command(self, name, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        *_, error, result = self._receive()
        assert not error, error
        return result

    def evaluate(self, expression):
        return self.command("ExecuteScript", script=f"return {expression}", args=[])["value"]

    def press(self, *keys):
        steps = [{"type": kind, "value": KEYS.get(key, key)} for key in keys for kind in ("keyDown", "keyUp")]
        self.command("PerformActions", actions=[{"type": "key", "id": "keyboard", "actions": steps}])

    def rest_on(self, x, y):
        steps = [{"type": "pointerMove", "x": x, "y": y}, {"type": "pause", "duration": 600}]
        self.command("PerformActions", actions=[{"type": "pointer", "id": "mouse", "actions": steps}])


@contextlib.contextmanager
def firefox(profile):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("no firefox is on PATH")
    profile.mkdir()
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    with subprocess.Popen(
        [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    ) as process:
        try:
            announced = profile / "MarionetteActivePort"
            port = waiting_for(lambda: announced.is_file() and announced.read_text().strip())
            with socket.create_connection(("127.0.0.1", int(port)), timeout=180) as connection:
                yield Firefox(connection.makefile("rwb"))
        finally:
            process.terminate()
