"""The station's page and the requests that it makes. Images are asked for by key, never by name or place."""

from flask import Flask, Response, abort, request
from werkzeug.exceptions import HTTPException

from vcc_jax.cases.layouts.listing import Entry
from vcc_jax.errors import UserError
from vcc_jax.station.assistant import Advice, Assistant
from vcc_jax.station.guard import Guard, add_headers
from vcc_jax.station.images import Images, StalePageError, blinded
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
    app.register_error_handler(StalePageError, lambda error: ({"error": str(error)}, 410))
    app.register_error_handler(UserError, lambda error: ({"error": str(error)}, 400))
    app.register_error_handler(
        OSError, lambda error: ({"error": f"The station's disk: {error.strerror}"}, 500)
    )
    images = Images(study, readings.secret)

    def field(name: str) -> object:
        body = request.get_json()
        return body.get(name) if isinstance(body, dict) else None

    def reader() -> str:
        return readings.known_as(reader_name(field("reader")))

    def label() -> str:
        if (answer := field("label")) not in study.classes:
            abort(400, "That is none of the classes.")
        return str(answer)

    def advise(entry: Entry) -> tuple[Assistant, Reading, Advice]:
        if assistant is None:
            raise StalePageError("The station runs without a model.")
        if (reading := readings.get(reader(), entry.id)) is None:
            abort(403, "The model is shown only after the reader's own answer.")
        with blinded():
            return assistant, reading, assistant.advise(entry.image, reading)

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @app.post("/api/session")
    def session() -> dict[str, object]:
        name, queue = reader(), []
        for place, entry in enumerate(study.order_for(name), 1):
            reading = readings.get(name, entry.id)
            if reading is None or (assistant and reading.run and not reading.review):
                answer = reading.label if reading else None
                queue.append({"key": images.key_of(entry), "place": place, "answer": answer})
        about = {"reader": name, "classes": study.classes, "total": len(study.entries)}
        return about | {"queue": queue, "maxEvents": MAX_EVENTS}

    @app.get("/api/images/<key>")
    def image(key: str) -> Response:
        """Bare grey levels: window and level then work at full depth, and no DICOM tag leaves."""
        entry = images.entry(key)
        served = images.read(entry)
        if assistant:
            assistant.prepare(entry.image)
        levels = served.levels
        headers = {
            "X-Shape": ",".join(map(str, levels.shape)),
            "X-Bits": str(8 * levels.itemsize),
            "X-Version": served.version,
        }
        content = levels.astype(levels.dtype.newbyteorder("<"), copy=False).tobytes()
        return Response(content, mimetype="application/octet-stream", headers=headers)

    @app.post("/api/images/<key>/answer")
    def answer(key: str) -> dict[str, object]:
        entry = images.entry(key)
        height, width = images.size_as_seen(entry, field("version"))
        name, choice, trace = reader(), label(), parse_trace(field("trace"))
        stays = find_stays(trace, height, width)
        reading = readings.add(name, entry.id, choice, trace, stays, assistant.name if assistant else None)
        return {"stays": reading.stays, "assisted": assistant is not None}

    @app.post("/api/images/<key>/model")
    def model(key: str) -> dict[str, object]:
        _, reading, advice = advise(images.entry(key))
        opinions = {kind: opinion._asdict() for kind, opinion in advice.opinions.items()}
        return {"stays": reading.stays, "opinions": opinions, "objection": advice.objection}

    @app.post("/api/images/<key>/review")
    def review(key: str) -> dict[str, object]:
        helper, reading, advice = advise(images.entry(key))
        if field("shown") != advice.probabilities:
            raise StalePageError("The model's prediction has changed since this page showed it.")
        readings.add_review(reading, label(), helper.name, advice.probabilities)
        return {}

    return app
