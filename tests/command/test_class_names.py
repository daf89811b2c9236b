import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sota_fast.encoders.names import spoken, write_prompts
from sota_fast.errors import InputError
from sota_fast.labelling import classes
from sota_fast.labelling.classes import ClassList


def read_classes(source):
    return classes.read_classes(source).names


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("SeaLake", "sea lake"),
        ("golden_retriever", "golden retriever"),
        ("HerbaceousVegetation", "herbaceous vegetation"),
        ("iPod", "ipod"),
        ("T-shirt", "t-shirt"),
        ("cafe\u0301\xa0 terrace", "café terrace"),
    ],
)
def test_names_are_spoken_as_words(name, words):
    assert spoken(name) == words


def test_a_list_ignores_spaces_and_empty_entries():
    assert read_classes(" cat, sea lion,,AC/DC,") == ["cat", "sea lion", "AC/DC"]


@pytest.mark.parametrize("repeat", ["cat", "Cat"])
def test_a_duplicate_is_named_and_counted_once(repeat, caplog):
    assert read_classes(f"cat,dog,{repeat}") == ["cat", "dog"]
    assert caplog.messages == [f"the class {repeat!r} repeats 'cat'; they count as one class"]


def test_a_long_list_that_repeats_two_names_stays_usable(caplog):
    names = [f"class {k}" for k in range(996)] + ["missile", "sunglasses"]
    assert read_classes(",".join([*names, "missile", "sunglasses"])) == names
    assert len(caplog.messages) == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "café\ntench, Tinca tinca"),
        ("classes.txt", "\ufeffcafé\r\ntench, Tinca tinca\r\n"),
        ("classes.txt", "café\rtench, Tinca tinca\r"),
        ("classes", "# Our classes\n\n  café\t\n\ntench, Tinca tinca \n\n"),
        ("classes.txt", "Class name\ncafé\ntench, Tinca tinca"),
        ("classes.txt", "Our pond\n\nclass\ncafé\ntench, Tinca tinca"),
        ("classes.csv", 'name,\ncafé,\n,\n"tench, Tinca tinca",'),
        ("classes.csv", 'café;;\n"tench, Tinca tinca";;'),
        ("classes.csv", '"café"\r\n""\r\n"tench, Tinca tinca"\r\n'),
    ],
)
def test_a_file_as_people_save_it(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_classes(str(tmp_path / name)) == ["café", "tench, Tinca tinca"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("classes.txt", "café\ndog".encode("cp1252"), "not UTF-8"),
        ("classes.txt", "cat\ndog".encode("utf-16"), "not UTF-8"),
        ("classes.txt", "cat\ndog".encode("utf-16-le"), "line 1"),
        ("classes.txt", b" \n", "no class names"),
        ("classes.txt", b"cat,dog\n", "line 1"),
        ("classes.txt", b"cat\n\ndog,\n", "line 3"),
        ("classes.txt", b"0\tcat\n1\tdog\n", "line 1"),
        ("classes.csv", b"cat;0.9\ndog;0.1\n", "line 1"),
        ("classes.txt", b"Land cover classes\ncat\ndog\n", "line 1.*title"),
        ("classes.txt", b"Our pets\n\ncat\ndog\n", "line 1.*title"),
        ("classes.txt", b"Pets:\ncat\ndog\n", "line 1.*title"),
        ("classes.txt", b"bottle\nlabel\ncap\n", "line 1.*title"),
        ("classes.txt", b"cat,0.9\ndog,0.1\n", "line 1.*header"),
        ("classes.txt", b"- cat\n- dog\n", "line 1"),
        ("classes.csv", b"class,prompt\ncat,a small, furry cat\n", "line 2.*more cells"),
        ("classes.csv", b'class,prompt\ncat,"a cat\ndog,a dog\n', "line 2.*quote"),
        ("classes.csv", b"class,prompt,Prompt\ncat,a,b\n", "line 1.*two columns"),
        ("classes.txt", b"name,notes\ncat,small, furry\ndog\n", "line 2.*more cells"),
        ("classes.csv", b"class,prompt\n,a cat\n", "line 2.*no class name"),
        ("classes.csv", b"class,share\ncat,1\ndog,\n", "line 3.*every class"),
        ("classes.csv", b"class,share\ncat,-1\ndog,2\n", "line 2"),
        ("classes.csv", b"class,share\ncat,nan\ndog,2\n", "line 2"),
        ("classes.csv", b"class,share\ncat,0\ndog,0\n", "every proportion is 0"),
        ("classes.csv", b"class,share\ncat,10%\ndog,90\n", "line 3.*percentages"),
        ("classes.csv", b"class;count\ncat;1.200\ndog;300\n", "line 2.*thousands"),
        ("classes.csv", b"class,count\ncat,1\nCat,2\n", "line 3.*already"),
        ("classes.csv", b"class,count\ncat,1\ndog,2\nTotal,3\n", "line 4.*sum"),
        ("classes.txt", b"x" * 501, "over 500 characters"),
        pytest.param("classes.txt", b"x\n" * 100_002, "the limit is 100,000", id="many"),
        ("classes.json", b'[\n"cat",\n"dog"\n]', "line 1"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_classes(str(tmp_path / name))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([["class", "prompt", "proportion"], ["Class Name", "PROMPT TEXT", "Share (%)"]]),
    st.sampled_from([("0.25", "0.75"), ("0,25", ",75"), ("25%", "75 %"), ("2.5E-01", "7.5E-01")]),
    st.sampled_from([[], [["Pond life"]], [["Pond life", "", ""], ["", "", ""]]]),
    st.permutations(range(3)),
)
def test_a_table_as_spreadsheets_save_it(
    tmp_path_factory, separator, end, encoding, quoting, header, shares, title, order
):
    rows = [header, ["café", 'a small, "cosy" café', shares[0]], ["", "", ""], ["tench; Tinca ", "", shares[1]]]
    with (path := tmp_path_factory.mktemp("table") / "classes.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator=end, quoting=quoting)
        writer.writerows([*title, *([row[at] for at in order] for row in rows)])
    found = classes.read_classes(str(path))
    assert found == ClassList(["café", "tench; Tinca"], {"café": ['a small, "cosy" café']}, found.proportions)
    assert found.proportions[1] == 3 * found.proportions[0] > 0


def test_a_column_that_is_not_used_is_named(tmp_path, caplog):
    (tmp_path / "c.csv").write_text("label,name,proporton\n0,cat,1\n1,dog,2\n")
    assert classes.read_classes(str(tmp_path / "c.csv")) == ClassList(["cat", "dog"])
    assert "not used: label, proporton" in caplog.text


@pytest.mark.parametrize("names", [["bottle", "label, sticker", "cap"], ["bottle", "cap", "label, sticker"]])
def test_a_name_with_a_comma_is_not_taken_for_a_header(tmp_path, names):
    (tmp_path / "c.txt").write_text("\n".join(names))
    assert read_classes(str(tmp_path / "c.txt")) == names


def test_under_a_header_any_word_is_a_class(tmp_path):
    (tmp_path / "c.txt").write_text("class\nbottle\nlabel\nevening classes\n")
    assert read_classes(str(tmp_path / "c.txt")) == ["bottle", "label", "evening classes"]


@pytest.mark.parametrize("source", ["clases.txt", "lists/animals"])
def test_a_missing_file_is_not_taken_for_a_class(source):
    with pytest.raises(InputError, match="there is no file"):
        read_classes(source)


def test_a_list_without_commas_gets_a_warning(caplog):
    assert read_classes("cat;dog") == ["cat;dog"]
    assert "is the only class" in caplog.text


def test_only_empty_braces_are_filled():
    assert write_prompts(["{cat}"], ["a {}", "{x} {} or {}"]) == [["a {cat}", "{x} {cat} or {cat}"]]
