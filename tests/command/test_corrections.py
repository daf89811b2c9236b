import csv
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sota_fast.errors import InputError
from sota_fast.labelling.corrections import read_known_labels
from sota_fast.labelling.table import write_labels

PATHS = ["=a.jpg", "été/b, c.jpg", "caf\udce9.jpg", "# d;e.jpg", "f.jpg"]
CLASSES = ["SeaLake", "forêt", "-ve", "01"]


def edit(path, changes, to=None, encoding="utf-8"):
    with open(path, encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    with open(to or path, "w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | changes.get(row["path"], {}) for row in rows)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from([str, str.upper, str.lower, lambda cell: unicodedata.normalize("NFD", cell), " {} ".format]),
    st.sampled_from([[], [["Checked on Monday"], []], [["sep=;"]]]),
    st.permutations(range(5)),
    st.permutations(range(4)),
)
def test_a_trip_through_a_spreadsheet(tmp_path_factory, separator, encoding, retype, title, rows_order, columns_order):
    path = tmp_path_factory.mktemp("trip") / "labels.csv"
    write_labels(path, PATHS, CLASSES, np.array([[0], [2], [0], [3], [3]]), [0.5] * 5)
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    rows[0][1], rows[1][1], rows[2][1], rows[3][3], rows[4][1] = "'-ve", "forêt", "1", "", "1"
    with path.open("w", encoding=encoding, newline="") as file:
        table = [header, *(rows[at] for at in rows_order), [""] * 4]
        csv.writer(file, delimiter=separator).writerows(
            title + [[retype(row[at]) for at in columns_order] for row in table]
        )
    assert read_known_labels(path, PATHS, CLASSES) == dict(zip(PATHS, [2, 1, 3, 3], strict=False))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("f.jpg,forêt\n", "no header"),
        ("path,label\ng.jpg,forêt\n", "line 2.*not one of the images"),
        ("path,label\n\nf.jpg,foret\n", "line 3.*Did you mean 'forêt'"),
        ("path,label\nf.jpg,forêt\nf.jpg,01\n", "line 3.*both"),
        ("path,label\nf.jpg,for\udceat\n", "not UTF-8"),
    ],
)
def test_a_doubtful_file_names_the_cause(tmp_path, content, message):
    (tmp_path / "l.csv").write_text(content, encoding="utf-8", errors="surrogateescape")
    with pytest.raises(InputError, match=message):
        read_known_labels(tmp_path / "l.csv", PATHS, CLASSES)


def test_a_correction_to_a_class_that_is_spelled_almost_alike(tmp_path):
    (tmp_path / "l.csv").write_text("path,label,suggested\na.jpg,black bird,blackbird\n")
    assert read_known_labels(tmp_path / "l.csv", ["a.jpg"], ["blackbird", "black bird"]) == {"a.jpg": 1}


def test_names_that_differ_only_in_case_are_not_guessed(tmp_path):
    (tmp_path / "l.csv").write_text("path,label\nA.JPG,01\n")
    with pytest.raises(InputError, match="not one of the images"):
        read_known_labels(tmp_path / "l.csv", ["a.jpg", "A.jpg"], CLASSES)


@pytest.mark.usefixtures("loaded_models")
def test_corrections_stand_pull_others_along_and_survive_the_next_round(classify, make_images):
    colours = {
        f"{name}{n}.png": f"hsl({hue + n}, 90%, 50%)"
        for name, hue in {"r": 0, "b": 235, "v": 270}.items()
        for n in range(8)
    }
    arguments = make_images(colours), "--classes", "red,blue,other"
    first = {row["path"]: row["label"] for row in classify(*arguments).rows}
    wanted = "blue" if first["v0.png"] == "other" else "other"
    edit("labels.csv", {"v0.png": {"label": wanted}, "r0.png": {"suggested": ""}}, to="checked.csv")
    run = classify(*arguments, "--labels", "checked.csv")
    assert "2 labels from checked.csv" in run.out
    assert {row["label"] for row in run.rows if row["path"] in ("v0.png", "v1.png")} == {wanted}
    assert [row["path"] for row in run.rows if not row["suggested"]] == ["r0.png", "v0.png"]
    assert "2 labels from labels.csv" in classify(*arguments, "--labels", "labels.csv", "--output", "next.csv").out


@pytest.mark.usefixtures("loaded_models")
@pytest.mark.parametrize("change", [{"label": "blue"}, {"suggested": ""}])
def test_labels_of_the_users_are_overwritten_only_by_a_run_that_keeps_them(classify, colour_folder, change):
    classify(colour_folder)
    edit("labels.csv", {"red/0.png": change})
    edit("labels.csv", {}, to="copy.csv")
    run = classify(colour_folder)
    assert (run.code, run.rows[8] | change) == (2, run.rows[8])
    assert "holds labels of yours, as on line 10" in run.err
    assert "one of the inputs" in classify(colour_folder, "--labels", "labels.csv").err
    assert classify(colour_folder, "--labels", "copy.csv").code == 0
    assert classify(colour_folder).code == 2


@pytest.mark.usefixtures("loaded_models")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_correction_that_is_saved_during_a_run_is_not_lost(classify, colour_folder, encoder, tmp_path, encoding):
    def encode_and_correct(pixels, encode=encoder.encode_images):
        edit("labels.csv", {"red/0.png": {"label": "rosé"}}, to="mine.csv", encoding=encoding)
        return encode(pixels)

    classify(colour_folder)
    edit("labels.csv", {}, to="mine.csv")
    encoder.encode_images = encode_and_correct
    assert classify(colour_folder, "--no-store", "--output", "mine.csv").code == 2
    assert "rosé" in (tmp_path / "mine.csv").read_text(encoding)
