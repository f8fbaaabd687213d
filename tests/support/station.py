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


def resting_in_turn(points, seconds=0.5):
    """One stay at each point, with the pointer away in between."""
    return [
        event
        for turn, (x, y) in enumerate(points)
        for event in ([2 * turn * seconds, x, y, 10], [(2 * turn + 1) * seconds, None, None, 10])
    ]


def queue_of(client, reader="ann"):
    return client.post("/api/session", json={"reader": reader}).json["queue"]


def address(client, number):
    """Of the image with this number, from 0, at a station that keeps its data's order."""
    return f"/api/images/{queue_of(client, 'nobody')[number]['key']}"


def post(client, number, step, reader="ann", **body):
    image = address(client, number)
    version = client.get(image).headers["X-Version"]
    return client.post(f"{image}/{step}", json={"reader": reader, "version": version, **body})
