"""The station's page and the requests that it makes. Images are asked for by key, never by name or place."""

from flask import Flask, Response, abort, request
from werkzeug.exceptions import HTTPException

from vcc_jax.cases.layouts.listing import Entry
from vcc_jax.errors import UserError
from vcc_jax.station.assistant import Advice, Assistant
from vcc_jax.station.folder import now
from vcc_jax.station.guard import Guard, add_headers
from vcc_jax.station.images import Images, StalePageError, UnusableImageError, blinded
from vcc_jax.station.readings import ConflictError, Readings, reader_name
from vcc_jax.station.records import Reading, Review
from vcc_jax.station.study import Study
from vcc_jax.station.traces import MAX_EVENTS, parse_trace

MAX_REQUEST_BYTES = 100 * MAX_EVENTS


def create_app(study: Study, readings: Readings, guard: Guard, assistant: Assistant | None = None) -> Flask:
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    app.before_request(guard.check)
    app.after_request(add_headers)
    app.register_error_handler(HTTPException, lambda error: ({"error": error.description}, error.code))
    app.register_error_handler(ConflictError, lambda error: ({"error": str(error)}, 409))
    app.register_error_handler(StalePageError, lambda error: ({"error": str(error)}, 410))
    app.register_error_handler(UnusableImageError, lambda error: ({"error": str(error)}, 422))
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
        return study.question.read_answer(field("label"))

    def awaits_model(reading: Reading) -> bool:
        return bool(assistant and reading.run and not reading.review)

    def advise(entry: Entry) -> tuple[Assistant, Reading, Advice]:
        if assistant is None:
            raise StalePageError("The station runs without a model.")
        if (reading := readings.get(reader(), entry.id)) is None:
            raise ConflictError("The model is shown only after your own answer.")
        with blinded():
            return assistant, reading, assistant.advise(entry.image, reading)

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @app.post("/api/session")
    def session() -> dict[str, object]:
        """The images that are left in the reader's order, and the finished ones in the order of answering."""
        name, queue, finished = reader(), [], []
        if readings.is_withdrawn(name):
            abort(403, "The study's owner has withdrawn this reader.")
        for place, entry in enumerate(study.order_for(name), 1):
            reading = readings.get(name, entry.id)
            item = {"key": images.key_of(entry), "place": place, **_state(reading)}
            if reading is None or awaits_model(reading):
                queue.append(item)
            else:
                finished.append((reading.finished, place, item))
        return {
            "reader": name,
            "classes": study.classes,
            "isMultiLabel": study.question.is_multi_label,
            "total": len(study.entries),
            "read": readings.count_of(name),
            "queue": queue,
            "history": [item for *_, item in sorted(finished)],
            "maxEvents": MAX_EVENTS,
        }

    @app.get("/api/images/<key>")
    def image(key: str) -> Response:
        entry = images.entry(key)
        try:
            served = images.read(entry)
        except UnusableImageError:
            readings.note_image(entry.id, is_readable=False)
            raise
        readings.note_image(entry.id, is_readable=True)
        if assistant:
            assistant.prepare(entry.image)
        headers = served.pixels.headers() | {"X-Version": served.version}
        return Response(served.pixels.content(), mimetype="application/octet-stream", headers=headers)

    @app.post("/api/images/<key>/answer")
    def answer(key: str) -> dict[str, object]:
        entry, version = images.entry(key), str(field("version"))
        size = images.size_as_seen(entry, version)
        name, choice, trace = reader(), label(), parse_trace(field("trace"))
        run = assistant.name if assistant else None
        reading = readings.add(name, entry.id, choice, trace, size, version, run)
        return {
            "stays": reading.stays,
            "assisted": awaits_model(reading),
            "read": readings.count_of(name),
            "state": _state(reading),
        }

    @app.post("/api/images/<key>/undo")
    def undo(key: str) -> dict[str, object]:
        readings.undo(reader(), images.entry(key).id, label())
        return {"read": readings.count_of(reader())}

    @app.post("/api/images/<key>/model")
    def model(key: str) -> dict[str, object]:
        helper, reading, advice = advise(images.entry(key))
        readings.show_model(reading, helper.name)
        opinions = {kind: opinion._asdict() for kind, opinion in advice.opinions.items()}
        return {
            "answer": reading.label,
            "stays": reading.stays,
            "opinions": opinions,
            "objection": advice.objection,
        }

    @app.post("/api/images/<key>/review")
    def review(key: str) -> dict[str, object]:
        helper, reading, advice = advise(images.entry(key))
        if field("shown") != advice.probabilities:
            raise StalePageError("The model's prediction has changed since this page showed it.")
        readings.add_review(
            reading, Review(label(), now(), helper.name, advice.probabilities, advice.answers)
        )
        return {}

    return app


def _state(reading: Reading | None) -> dict[str, object]:
    """How far a reader has got with an image."""
    return {
        "answer": reading.label if reading else None,
        "final": reading.review.label if reading and reading.review else None,
        "sawModel": bool(reading and reading.saw_model),
    }
