import pytest

from sota_fast.encoders.names import spoken, write_prompts
from sota_fast.errors import InputError
from sota_fast.labelling.classes import read_classes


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
        ("classes.json", b'[\n"cat",\n"dog"\n]', "line 1"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_classes(str(tmp_path / name))


@pytest.mark.parametrize("source", ["clases.txt", "lists/animals"])
def test_a_missing_file_is_not_taken_for_a_class(source):
    with pytest.raises(InputError, match="there is no file"):
        read_classes(source)


def test_a_list_without_commas_gets_a_warning(caplog):
    assert read_classes("cat;dog") == ["cat;dog"]
    assert "is the only class" in caplog.text


def test_only_empty_braces_are_filled():
    assert write_prompts(["{cat}"], ["a {}", "{x} {} or {}"]) == [["a {cat}", "{x} {cat} or {cat}"]]
