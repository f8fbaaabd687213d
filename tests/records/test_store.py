import socket
import weakref
from types import SimpleNamespace

import numpy as np
import tensorflow_datasets as tfds

from vcc_jax.files import cache_folder
from vcc_jax.records import store


def test_plain_tfds_reads_every_shard_of_a_quiet_offline_build(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("VCC_CACHE", str(tmp_path))
    monkeypatch.setattr(store, "_SHARD_LENGTH", 3)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: lookups.append(address))
    lookups, cases = [], [SimpleNamespace(id=number) for number in range(7)]
    rows = store.cached_rows("gaze", [], cases, lambda case: {"gaze": np.full((2, 3), case.id, np.float32)})

    (folder,) = (path for path in cache_folder("datasets").iterdir() if path.is_dir())
    builder = tfds.builder_from_directory(folder)
    assert builder.info.splits["cases"].shard_lengths == [3, 3, 1]
    assert [row["gaze"][1, 2] for row in builder.as_data_source("cases")] == list(range(7))
    assert rows[cases[4]]["gaze"].tolist() == [[4, 4, 4], [4, 4, 4]]
    assert not lookups and capfd.readouterr().out == ""


def test_a_row_is_let_go_once_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("VCC_CACHE", str(tmp_path))
    monkeypatch.setattr(store, "map_with_progress", lambda make, cases, _: (make(case) for case in cases))
    alive, counts = weakref.WeakValueDictionary(), []

    def make(case):
        gaze = alive[case.id] = np.zeros((2, 2), np.float32)
        counts.append(len(alive))
        return {"gaze": gaze}

    store.cached_rows("gaze", [], [SimpleNamespace(id=number) for number in range(50)], make)
    assert len(counts) == 50 and max(counts) <= 2
