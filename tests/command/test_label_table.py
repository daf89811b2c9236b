import csv

import numpy as np
import pytest

from sota_fast.labelling.table import write_labels


def written_row(tmp_path, path, label):
    write_labels(tmp_path / "labels.csv", [path], [label], np.array([[0]]), [0.98765])
    with (tmp_path / "labels.csv").open(encoding="utf-8", newline="") as file:
        header, row = csv.reader(file)
    assert header == ["path", "label", "confidence", "suggested"]
    assert row[3] == row[1]
    return row[:3]


@pytest.mark.parametrize("name", ['a, "b"', "two\nlines", "two\rlines", "été 猫", "a=b"])
def test_odd_names_survive(tmp_path, name):
    assert written_row(tmp_path, name, name) == [name, name, "0.9877"]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1+1", " =1+1"])
def test_names_never_become_formulas(tmp_path, name):
    assert written_row(tmp_path, name, name)[:2] == [f"./{name}", f"'{name}"]


def test_a_file_name_that_is_not_unicode_is_escaped(tmp_path):
    assert written_row(tmp_path, "caf\udce9.jpg", "cat")[0] == r"caf\udce9.jpg"


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    output = tmp_path / "labels.csv"
    output.write_text("earlier")
    with pytest.raises(ValueError, match="shorter"):
        write_labels(output, ["a.jpg", "b.jpg"], ["cat"], np.array([[0]]), [1.0])
    assert output.read_text() == "earlier"
    assert list(tmp_path.iterdir()) == [output]
