"""The program of a process that loads examples. Its argument is the descriptor of a socket to its parent."""

import contextlib
import io
import pickle
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

from vcc_jax.batches import pool


class _Unpickler(pickle.Unpickler):
    """A function arrives with numbers in place of the data set's parts, which were sent once."""

    def __init__(self, pickled: bytes, parts: Sequence[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._parts = parts

    def persistent_load(self, number: Any) -> object:
        return self._parts[number]


def _serve(parent: socket.socket) -> None:
    parts = pickle.loads(pool.receive(parent))
    functions: dict[int, Callable[..., object]] = {}
    pool.send(parent, "ready")
    while True:
        number, pickled, arguments = pool.receive(parent)
        if pickled is not None:
            functions[number] = _Unpickler(pickled, parts).load()
        try:
            result = functions[number](*arguments)
        except Exception:
            result = None  # The parent repeats the call, and so gets the error with its causes.
        pool.send(parent, result)


def main() -> None:
    # Slurm signals every process of a job. The parent still needs batches until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    # The socket closes when the parent dies, however it dies.
    with socket.socket(fileno=int(sys.argv[1])) as parent, contextlib.suppress(ConnectionError):
        _serve(parent)


if __name__ == "__main__":
    main()
