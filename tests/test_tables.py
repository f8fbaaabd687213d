import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vcc_jax import tables
from vcc_jax.errors import UserError
from vcc_jax.files import write_csv
from vcc_jax.tables import read_table

CLEAN = "id,x,note\n007,0.5,Ödem\n1.2.276.0,1250.25,é\n"
SEMICOLONS = "id;x;note\n007;0,5;Ödem\n1.2.276.0;1250,25;é\n"
FORMS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "header case": CLEAN.replace("id,x,note", " ID , X,Note"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "title": "Study 3, reader A\n;;\n" + SEMICOLONS,
    "padded title": "Study 3,,\n" + CLEAN,
    "sep line": "sep=;\n" + SEMICOLONS,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "quoted decimal commas": 'id,x,note\n007,"0,5",Ödem\n1.2.276.0,"1.250,25",é\n',
    "joined files": CLEAN.replace("Ödem\n", "Ödem\nid,x,note\n"),
}


def table_of(folder, content, required=()):
    (folder / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(folder / "t.csv", required)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_and_encoding_gives_the_same_values(tmp_path, form):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"):
        for required in ((), ("id", "x")):
            table = table_of(tmp_path, FORMS[form].encode(encoding), required)
            assert table.text("id") == ["007", "1.2.276.0"]
            assert table.numbers("x").tolist() == [0.5, 1250.25]
            assert table.text("note") == ["Ödem", "é"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,x\na,1\n\nb,oops\n", r"t.csv, line 4: x is 'oops', not a number"),
        ("id,x\na,inf\n", "line 2: x is 'inf'"),
        ("id,x\na,\n", "line 2: x is ''"),
        ("id,x\na,0,5\n", "line 2 has 3 cells, but the header has 2"),
        ('id,x\n"a,1\nb,2\n', "line 2: .*quotation mark"),
        ("id;x\na;265\nb;1,250\n", "line 3: .*thousands"),
        ("id,x,x\na,1,2\n", "2 different columns called 'x'"),
        ("id,y\na,1\n", "no column 'x'.*has: id, y"),
        ("\n\n", "is empty"),
    ],
)
def test_errors_name_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        table_of(tmp_path, content, ("id", "x")).numbers("x")


def test_missing_values_are_filled_only_on_request(tmp_path):
    table = table_of(tmp_path, "id,x\na,NA\nb,\nc,\N{MINUS SIGN}2\n")
    np.testing.assert_array_equal(table.numbers("x", missing=np.nan), [np.nan, np.nan, -2])
    assert table.take(np.array([2])).where(0).endswith("line 4")


def test_cells_escaped_for_spreadsheets_come_back(tmp_path):
    write_csv(tmp_path / "t.csv", ["id", "x"], [["=1+1", -1], ["'=a", 2], ["'b", 3]])
    assert read_table(tmp_path / "t.csv").text("id") == ["=1+1", "'=a", "'b"]


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(UserError, match=r"limit .* 500 MB"):
        read_table(tmp_path / "t.csv")


@given(
    st.lists(st.tuples(st.text('aé0,;"\t\n |', max_size=6), st.floats(-1e9, 1e9))), st.sampled_from(",;\t")
)
def test_what_the_csv_module_writes_reads_back(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("id", "x"), *rows])
    table = table_of(tmp_path_factory.mktemp("table"), text.getvalue(), ("id", "x"))
    assert list(zip(table.text("id"), table.numbers("x"), strict=True)) == [(a.strip(), b) for a, b in rows]


@given(st.binary(max_size=60) | st.text('idx,;"\n\r\t.0159-e\0', max_size=60).map(str.encode), st.booleans())
def test_any_bytes_give_numbers_or_a_message(tmp_path_factory, content, with_header):
    try:
        table = table_of(tmp_path_factory.mktemp("table"), b"id,x\n" * with_header + content)
        assert np.isfinite(table.numbers("x")).all()
    except UserError as error:
        assert "t.csv" in str(error)
