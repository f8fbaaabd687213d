"""Opens the reading station."""

import contextlib
import logging
import secrets
import socket
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import waitress

import vcc_jax
from vcc_jax.errors import UserError, some
from vcc_jax.files import local_path
from vcc_jax.station.app import MAX_REQUEST_BYTES, create_app
from vcc_jax.station.assistant import Assistant
from vcc_jax.station.guard import Guard, is_loopback
from vcc_jax.station.readings import Readings, stored_classes
from vcc_jax.station.study import read_study
from vcc_jax.station.tables import relative_path
from vcc_jax.station.traces import find_stays

logger = logging.getLogger(__name__)


class Station:
    """The reading station, ready at `url` once `serve()` runs. The options are those of `vcc read`."""

    def __init__(
        self,
        data: str | Path,
        out: str | Path | None = None,
        *,
        classes: Sequence[str] | None = None,
        run: str | Path | None = None,
        host: str = "127.0.0.1",
        port: int = 8750,
        token: bool = False,
        allow_hosts: Sequence[str] = (),
        shuffle: bool = True,
    ) -> None:
        data = local_path(data)
        folder = (data.parent if data.is_file() else data).resolve()
        self.out = local_path(out) if out else folder.parent / f"{folder.name}-readings"
        is_open = not is_loopback(host) or bool(allow_hosts)
        guard = Guard(host, secrets.token_urlsafe(24) if token or is_open else None, allow_hosts)
        with contextlib.ExitStack() as stack:
            self._socket = stack.enter_context(_listen(host, port))
            predictor = vcc_jax.load(run) if run else None
            classes = classes or stored_classes(self.out) or (predictor.classes if predictor else None)
            bit_depth = predictor.settings.data.bit_depth if predictor else None
            self.study = read_study(data, classes, shuffle, bit_depth)
            assistant = None
            if predictor and run:
                if set(predictor.classes) != set(self.study.classes):
                    raise UserError(
                        f"{run} tells {some(predictor.classes)} apart, but readers choose from "
                        f"{some(self.study.classes)}. Give the run's classes, or another --out."
                    )
                predictor.config.data.bit_depth = self.study.bit_depth  # It sees what readers see.
                assistant = Assistant(predictor, relative_path(Path(run).resolve(), self.out))
                stack.callback(assistant.close)
            self.readings = Readings(self.out, self.study)
            stack.callback(self.readings.close)
            if assistant:
                logger.info("Compiling the model.")
                assistant.warm_up()
            find_stays(np.array([[0, 0, 0, 1], [1, 0, 0, 1.0]]), 1, 1)  # Imports I2MC before a reader waits.
            self.app = create_app(self.study, self.readings, guard, assistant)
            self._cleanup = stack.pop_all()
        address, port = self._socket.getsockname()[:2]
        name = f"[{host}]" if ":" in host else host
        if address in ("0.0.0.0", "::"):
            name = socket.gethostname()
        self.url = f"http://{name}:{port}/" + (f"?token={guard.token}" if guard.token else "")

    def serve(self) -> None:
        """Answers readers until Ctrl-C."""
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It warns of every request that waits.
        server = waitress.create_server(
            self.app, sockets=[self._socket], max_request_body_size=MAX_REQUEST_BYTES
        )
        try:
            server.run()
        finally:
            server.close()
            self.close()

    def close(self) -> None:
        self._cleanup.close()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
        ) from None
