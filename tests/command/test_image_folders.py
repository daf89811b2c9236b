import os

import pytest

from sota_fast.encoders.folder import find_images


@pytest.fixture
def touch(tmp_path):
    def create(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        return tmp_path

    return create


def test_hidden_files_and_folders_are_left_out(touch):
    assert find_images(touch("a.jpg", "._a.jpg", ".DS_Store", ".thumbnails/a.jpg", "notes.txt")) == ["a.jpg"]


def test_the_folder_itself_may_be_hidden(touch):
    assert find_images(touch(".data/a.jpg") / ".data") == ["a.jpg"]


def test_nested_images_come_in_one_order(touch):
    names = ["a/deep/er/1.PNG", "a/z.jpeg", "a b/é [1].tif", "b.JPG", "folder.jpg/c.webp"]
    assert find_images(touch(*reversed(names))) == names


def test_links_are_followed(touch):
    root = touch("photos/a.jpg", "elsewhere/b.jpg")
    (root / "photos/linked").symlink_to(root / "elsewhere")
    (root / "photos/c.jpg").symlink_to(root / "elsewhere/b.jpg")
    assert find_images(root / "photos") == ["a.jpg", "c.jpg", "linked/b.jpg"]


@pytest.mark.parametrize("target", ["photos", "photos/cats", ".", "photos/alias"])
def test_a_link_that_leads_back_adds_nothing(touch, target):
    root = touch("photos/cats/a.jpg", "neighbour/b.jpg")
    (root / "photos/alias").symlink_to(root / target)
    assert find_images(root / "photos") == ["cats/a.jpg"]


def test_an_unreadable_subfolder_is_named(touch, monkeypatch, caplog):
    def listdir(folder, listdir=os.listdir):  # permissions would not stop a test that runs as root
        if folder.name == "locked":
            raise PermissionError(13, "Permission denied")
        return listdir(folder)

    root = touch("a.jpg", "locked/b.jpg")
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", listdir)
        assert find_images(root) == ["a.jpg"]
    assert "locked: Permission denied" in caplog.text
