"""The station's page and the requests that it makes. Images are asked for by number, never by path."""

from typing import Any

from flask import Flask, Response, abort, request
from werkzeug.exceptions import HTTPException

from vcc_jax.data.images import read_picture
from vcc_jax.data.layouts.listing import Entry
from vcc_jax.errors import UserError
from vcc_jax.station.assistant import Assistant
from vcc_jax.station.guard import Guard, add_headers
from vcc_jax.station.readings import AlreadyAnsweredError, Readings, reader_name
from vcc_jax.station.records import Reading
from vcc_jax.station.study import Study
from vcc_jax.station.traces import MAX_EVENTS, find_stays, parse_trace

MAX_REQUEST_BYTES = 100 * MAX_EVENTS


def create_app(study: Study, readings: Readings, guard: Guard, assistant: Assistant | None = None) -> Flask:
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    app.before_request(guard.check)
    app.after_request(add_headers)
    app.register_error_handler(HTTPException, lambda error: ({"error": error.description}, error.code))
    app.register_error_handler(AlreadyAnsweredError, lambda error: ({"error": str(error)}, 409))
    app.register_error_handler(UserError, lambda error: ({"error": str(error)}, 400))
    app.register_error_handler(
        OSError, lambda error: ({"error": f"The station's disk: {error.strerror}"}, 500)
    )
    sizes: dict[int, tuple[int, int]] = {}

    def entry_at(number: int) -> Entry:
        return study.entries[number] if number < len(study.entries) else abort(404)

    def field(name: str) -> Any:
        body = request.get_json()
        return body.get(name) if isinstance(body, dict) else None

    def reader() -> str:
        return readings.known_as(reader_name(field("reader")))

    def label() -> str:
        return (
            field("label") if field("label") in study.classes else abort(400, "That is none of the classes.")
        )

    def answered(number: int) -> tuple[Assistant, Reading]:
        reading = readings.get(reader(), entry_at(number).id)
        if assistant is None or reading is None:
            abort(403, "The model is shown only with --run, and after the reader's own answer.")
        return assistant, reading

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @app.post("/api/session")
    def session() -> dict[str, Any]:
        name, queue = reader(), []
        for number in study.order_for(name):
            reading = readings.get(name, study.entries[number].id)
            if reading is None or (assistant and reading.run and not reading.review):
                queue.append(
                    {"number": number, "id": study.entries[number].id, "answer": reading and reading.label}
                )
        about = {"reader": name, "classes": study.classes, "total": len(study.entries)}
        return about | {"queue": queue, "assisted": assistant is not None, "maxEvents": MAX_EVENTS}

    @app.get("/api/images/<int:number>")
    def image(number: int) -> Response:
        """Bare grey levels: window and level then work at full depth, and no DICOM tag leaves."""
        levels = read_picture(entry_at(number).image).levels
        sizes[number] = levels.shape[0], levels.shape[1]
        if assistant:
            assistant.prepare(entry_at(number).image)
        headers = {"X-Shape": ",".join(map(str, levels.shape)), "X-Bits": str(8 * levels.itemsize)}
        content = levels.astype(levels.dtype.newbyteorder("<"), copy=False).tobytes()
        return Response(content, mimetype="application/octet-stream", headers=headers)

    @app.post("/api/images/<int:number>/answer")
    def answer(number: int) -> dict[str, Any]:
        entry, name, choice, trace = entry_at(number), reader(), label(), parse_trace(field("trace"))
        stays = find_stays(trace, *(sizes.get(number) or read_picture(entry.image).size))
        reading = readings.add(name, entry.id, choice, trace, stays, assistant.name if assistant else None)
        return {"stays": reading.stays}

    @app.post("/api/images/<int:number>/model")
    def model(number: int) -> dict[str, Any]:
        helper, reading = answered(number)
        opinions = helper.opinions(entry_at(number).image, reading)
        return {"stays": reading.stays, "opinions": {key: view._asdict() for key, view in opinions.items()}}

    @app.post("/api/images/<int:number>/review")
    def review(number: int) -> dict[str, Any]:
        (helper, reading), choice = answered(number), label()
        opinions = helper.opinions(entry_at(number).image, reading)
        readings.add_review(
            reading, choice, helper.name, {key: view.probabilities for key, view in opinions.items()}
        )
        return {}

    return app
