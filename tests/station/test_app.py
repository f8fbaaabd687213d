import contextlib
import json
import socket

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.folders import make_folder, noise, save, save_dicom
from support.station import post, resting_at

from vcc_jax import Station, UserError, convert_gaze
from vcc_jax.gaze.fixations import read_fixations
from vcc_jax.station.app import MAX_REQUEST_BYTES, create_app
from vcc_jax.station.guard import Guard
from vcc_jax.tables import read_table


@pytest.fixture
def images(tmp_path):
    for number, name in enumerate(["=a", "b", "c"]):
        save(tmp_path / "images" / f"{name}.png", noise(number, (50, 200)))
    return tmp_path / "images"


def opened(data, **options):
    return contextlib.closing(Station(data, port=0, **options))


@pytest.fixture
def station(images):
    with opened(images, classes=["no", "+yes"]) as station:
        yield station


@pytest.fixture
def client(station):
    return station.app.test_client()


def rows(path):
    return list(read_table(path).rows())


def test_answers_become_a_data_folder_beside_the_data(station, client, images):
    before = sorted(images.iterdir())
    post(client, 0, "answer", reader="@ann", label="+yes", trace=resting_at(50, 10, 60))
    post(client, 1, "answer", label="no", trace=resting_at(-40, 10))
    assert (station.out, sorted(images.iterdir())) == (images.with_name("images-readings"), before)
    assert [(row["id"], row["image"], row["label"]) for row in rows(station.out / "labels.csv")] == [
        ("=a", "../images/=a.png", "+yes"),
        ("b", "../images/b.png", "no"),
    ]
    (stays,) = read_fixations(station.out / "fixations.csv").by_id.values()
    assert_allclose(stays.canonical(), [[0.25, 0.2, 10]])
    for table in station.out.glob("*.csv"):
        cells = table.read_text().replace("\n", ",").split(",")
        assert "'=a" in cells
        assert not [cell for cell in cells if cell.startswith(("=", "+", "@"))]


def test_raw_traces_can_be_read_again(station, client):
    post(client, 0, "answer", label="no", trace=resting_at(50, 10, 2))
    (trace,) = station.out.glob("traces/*/*.csv")
    (stay,) = convert_gaze(trace, format="mouse", units="image-pixels", image_size=(200, 50)).fixations
    assert_allclose([stay.x, stay.y, stay.duration], [0.25, 0.2, 2], atol=0.03)


def test_readers_vote_and_a_tie_waits(station, client):
    for reader, label, labelled in [("ann", "no", ["no"]), ("bo", "+yes", []), ("cy", "+yes", ["+yes"])]:
        post(client, 0, "answer", reader=reader, label=label, trace=[])
        assert read_table(station.out / "labels.csv").text("label") == labelled
    assert len(rows(station.out / "answers.csv")) == 3


def test_the_datas_labels_are_kept_but_never_shown(tmp_path):
    data = make_folder(tmp_path / "data", patient=lambda n: f"p{n}", split=lambda n: "test")
    with opened(data) as station:
        client = station.app.test_client()
        queues = [client.post("/api/session", json={"reader": name}).json["queue"] for name in ("ann", "bo")]
        assert queues[0] != queues[1]
        assert sorted(queues[0], key=lambda item: item["id"])[1] == {"number": 1, "id": "c01", "answer": None}
        post(client, 1, "answer", label="0", trace=[])
        (row,) = rows(station.out / "labels.csv")
    assert [row[key] for key in ("label", "reader_label", "patient", "split")] == ["1", "0", "p1", "test"]


def test_a_reader_goes_on_later_and_cannot_change_an_answer(station, client, images):
    post(client, 1, "answer", reader="Ann", label="no", trace=resting_at(5, 5))
    station.close()
    with opened(images, shuffle=False) as again:
        client = again.app.test_client()
        session = client.post("/api/session", json={"reader": " ann "}).json
        assert (session["reader"], [item["id"] for item in session["queue"]]) == ("Ann", ["=a", "c"])
        kept = {path: path.read_bytes() for path in again.out.rglob("*.*")}
        assert post(client, 1, "answer", label="no", trace=[]).status_code == 200
        assert post(client, 1, "answer", label="+yes", trace=[]).status_code == 409
        assert kept == {path: path.read_bytes() for path in again.out.rglob("*.*")}


def test_an_edited_table_is_set_aside(station, client):
    post(client, 0, "answer", label="no", trace=[])
    (station.out / "labels.csv").write_text("mine")
    post(client, 1, "answer", label="no", trace=[])
    post(client, 2, "answer", label="no", trace=[])
    assert [path.read_text() for path in station.out.glob("*edited*")] == ["mine"]
    assert len(rows(station.out / "labels.csv")) == 3


def test_mistakes_at_the_start_are_explained(station, client, images, tmp_path):
    def refuses(message, data=images, **options):
        with pytest.raises(UserError, match=message):
            Station(data, **{"port": 0} | options)

    post(client, 0, "answer", label="no", trace=[])
    refuses("Another station")
    refuses("was read with the classes", classes=["a", "b"])
    refuses("holds other files", out=images, classes=["a", "b"])
    refuses("has no labels.*--classes", out=tmp_path / "new")
    refuses("different classes", out=tmp_path / "new", classes=["a", "A"])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refuses("another --port", port=taken.getsockname()[1])
    station.close()
    refuses("not in this data", data=make_folder(tmp_path / "other"), out=station.out)
    (stored,) = station.out.glob("readings/*/*.json")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"format_version": 2}))
    refuses("format version 2")


def test_images_arrive_at_full_depth_without_their_tags(tmp_path):
    values = np.array([[0, 1000, 1001], [30000, 50000, 65535]], np.uint16)
    save_dicom(tmp_path / "data" / "a.dcm", values, PatientName="Secret^Name")
    (tmp_path / "data" / "b.png").write_bytes(b"\x89PNG")
    with opened(tmp_path / "data", classes=["a", "b"]) as station:
        good, bad = map(station.app.test_client().get, ["/api/images/0", "/api/images/1"])
    assert good.headers["X-Shape"] == "2,3,1"
    assert_array_equal(np.frombuffer(good.data, "<u2"), values.ravel())
    assert "b.png is damaged" in bad.json["error"]


@pytest.mark.parametrize(
    "path",
    [
        "/api/images/3",
        "/api/images/-1",
        "/api/images/b.png",
        "/static/../app.py",
        "/static/%2e%2e/app.py",
        "/labels.csv",
    ],
)
def test_nothing_but_the_images_and_the_page_is_served(client, path):
    assert client.get(path).status_code == 404


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "127.0.0.1:9000", "Origin": "http://127.0.0.1:9000", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "elsewhere.example"}, 403),
        ({"Host": "localhost.elsewhere.example"}, 403),
        ({"Origin": "http://elsewhere.example"}, 403),
        ({"Origin": "http://localhost:9000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
    ],
)
def test_other_hosts_and_origins_are_refused(client, headers, status):
    assert client.get("/api/images/0", headers=headers).status_code == status
    assert client.post("/api/session", json={"reader": "a"}, headers=headers).status_code == status


def test_beyond_loopback_a_token_is_needed(station, images, tmp_path):
    with pytest.raises(ValueError, match="token"):
        Guard("0.0.0.0")
    client = create_app(station.study, station.readings, Guard("0.0.0.0", "secret")).test_client()
    own = {"base_url": "http://192.0.2.7:8750"}
    assert {client.get(path, **own).status_code for path in ("/", "/api/images/0", "/?token=wröng")} == {401}
    assert client.get("/?token=secret", base_url="http://elsewhere.example").status_code == 403
    assert "HttpOnly" in client.get("/?token=secret", **own).headers["Set-Cookie"]
    assert client.get("/api/images/0", **own).status_code == 200
    with opened(images, out=tmp_path / "new", classes=["a", "b"], token=True) as locked:
        assert locked.app.test_client().get("/").status_code == 401
        assert locked.app.test_client().get(locked.url).status_code == 302


def test_a_request_past_the_limit_is_refused(client):
    response = client.post(
        "/api/session", data=b" " * (MAX_REQUEST_BYTES + 1), content_type="application/json"
    )
    assert response.status_code == 413


CELL = st.none() | st.floats() | st.floats(0, 20) | st.integers() | st.text(max_size=2)
SOUND = st.lists(st.tuples(st.floats(0, 5), st.floats(-9, 99), st.floats(-9, 99), st.floats(0.1, 9))).map(
    sorted
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(reader=st.text(), trace=SOUND | CELL | st.lists(st.lists(CELL, min_size=3, max_size=5), max_size=4))
def test_any_answer_is_stored_or_refused(station, client, reader, trace):
    response = post(client, 0, "answer", reader=reader, label="no", trace=trace)
    assert response.status_code in (200, 400)
    assert all(
        0 <= x <= 1 and 0 <= y <= 1 and seconds > 0 for x, y, seconds, _ in response.json.get("stays", [])
    )
