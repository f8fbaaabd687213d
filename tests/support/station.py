"""The reading station as its own process, and a reader's requests."""

import contextlib
import subprocess
import sys


@contextlib.contextmanager
def running_station(*arguments, port=0):
    """Yields the address and the process of `vcc read`."""
    command = [sys.executable, "-m", "vcc_jax", "read", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().removeprefix("Open ").strip(), process
        finally:
            process.kill()


def resting_at(x, y, seconds=1.0):
    return [[0.5, x, y, 1], [0.5 + seconds, None, None, 1]]


def post(client, number, step, reader="ann", **body):
    return client.post(f"/api/images/{number}/{step}", json={"reader": reader, **body})
