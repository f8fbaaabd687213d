import pytest

from vcc_jax.errors import UserError
from vcc_jax.gaze.fixations import read_fixations


def read(tmp_path, text, units="auto"):
    (tmp_path / "fixations.csv").write_text(text)
    return read_fixations(tmp_path / "fixations.csv", units)


def test_rows_are_grouped_by_id_in_their_order(tmp_path):
    table = read(
        tmp_path, "id,x,y,duration,reader\n07,.3,.1,250,A\n7,.5,.5,100,B\n07,,,,A\n07,.2,1.07,500,B\n"
    )
    own = table.by_id["07"]
    assert (own.x.tolist(), own.weight.tolist(), own.reader.tolist()) == ([0.3, 0.2], [0.25, 0.5], ["A", "B"])
    assert own.on_image.tolist() == [True, False]
    assert not table.in_pixels and "without a position are left out (1)" in " ".join(table.notes)


def test_units_are_decided_once_for_the_file(tmp_path):
    text = "id,x,y\n" + "a,100,50\n" * 3 + "corner,1,0.5\n" + "lost,0,0\n" * 9
    assert "corner" in read(tmp_path, text).in_pixels
    assert not read(tmp_path, text, "fractions").in_pixels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,x,y\n" + "a,100,50\n" * 3 + "b,.1,.5\n" * 3, "line 2 looks like pixels, but line 5"),
        ("id,x,y,weight\na,.1,.1,-2\n", "line 2: weight is -2"),
        ("id,x,y\n,.1,.1\n", "line 2: the id is empty"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)
