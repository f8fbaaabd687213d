import numpy as np
import pytest

from vcc_jax.errors import UserError
from vcc_jax.runs.predictions import Predictions, read_predictions, write_predictions


def test_everything_written_is_read_back_exactly(tmp_path):
    probabilities = np.random.default_rng(0).dirichlet([0.05] * 4, 3).astype(np.float32)
    ids, classes = ["007", "=1+1", "é,b"], ["No finding", "A", "a", "=x"]
    labels = np.array([3, 1, 2])
    written = Predictions(
        ids, ["test", "test", "train"], ["p", None, "p"], labels, probabilities, classes, {"cc": [1, 2, 3]}
    )
    write_predictions(tmp_path / "p.csv", written)
    assert ",=" not in (tmp_path / "p.csv").read_text() and "\n=" not in (tmp_path / "p.csv").read_text()
    read = read_predictions(tmp_path / "p.csv")
    assert (read.ids, read.classes, read.patients) == (ids, classes, ["p", "", "p"])
    assert (read.probabilities == probabilities).all() and (read.labels == labels).all()
    assert read.of_split("train").extra == {"cc": ["3"]}


@pytest.mark.parametrize(
    "text",
    [
        "id,label,p_0,p_1\na,0,0.75,0.25\nb,1,0.125,0.875\n",
        "My model\n\nID;Label;P_0;P_1\na;0,0;0,75;0,25\n\nb;1,0;0,125;0,875\n",
        ",id,label,p_1\n0,a,0,0.25\n1,b,1,0.875\n",
    ],
)
def test_files_of_other_tools(tmp_path, text):
    (tmp_path / "p.csv").write_text(text)
    read = read_predictions(tmp_path / "p.csv")
    assert (read.ids, read.classes, read.labels.tolist()) == (["a", "b"], ["0", "1"], [0, 1])
    assert read.probabilities.tolist() == [[0.75, 0.25], [0.125, 0.875]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label,p_a,p_b\n", "no rows"),
        ("id,label,score\n1,a,0.5\n", "no probabilities.*'p_a'"),
        ("id,label,p_a\n1,a,0.5\n2,b,0.5\n3,c,0.5\n", "only the column 'p_a'"),
        ("id,label,p_a,p_a\n1,a,0.5,0.5\n", "two columns"),
        ("id,label,p_a,p_b\n1,a,0.5,0.5\n2,b,-1.5,2.5\n", "line 3.*logits"),
        ("id,label,p_a,p_b\n1,a,0.5,0.7\n", "line 2.*add up to 1"),
        ("id,label,p_a,p_b\n1,a,0.5,\n", "line 2: p_b"),
        ("id,label,p_a,p_b\n1,a,0.5,0.5\n2,c,0.5,0.5\n", "line 3: the label 'c'"),
        ("id,label,p_a,p_b\n1,a,0.5,0.5\n1,b,0.5,0.5\n", "line 3: the id '1' is also on line 2"),
    ],
)
def test_a_fault_is_named(tmp_path, text, message):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_predictions(tmp_path / "p.csv")
