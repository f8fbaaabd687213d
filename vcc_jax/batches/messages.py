"""Objects over a socket between our own processes. Large arrays are copied by the system alone, without the GIL."""

import pickle
import socket
import struct
from typing import Any

import numpy as np

_HEADER = struct.Struct("Q")
_LARGE = 2**16  # In bytes. Smaller arrays stay in the pickle, which saves a system call.


def send(connection: socket.socket, value: object) -> None:
    large: list[memoryview] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE:
            return True
        large.append(buffer.raw())
        return False

    pickled = pickle.dumps(value, protocol=5, buffer_callback=stays_in_pickle)
    first = pickle.dumps((pickled, [part.nbytes for part in large]))
    connection.sendall(_HEADER.pack(len(first)) + first)
    for part in large:
        connection.sendall(part)


def _read(connection: socket.socket, size: int) -> memoryview:
    whole = rest = np.empty(size, np.uint8).data
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError("The other process has ended.")
        rest = rest[count:]
    return whole


def receive(connection: socket.socket) -> Any:
    """Raises an OSError if the other process has ended."""
    (size,) = _HEADER.unpack(_read(connection, _HEADER.size))
    pickled, sizes = pickle.loads(_read(connection, size))
    return pickle.loads(pickled, buffers=[_read(connection, size) for size in sizes])
