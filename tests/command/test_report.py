import base64
import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from sota_fast.labelling.pipeline import solve_problem
from sota_fast.labelling.problem import Problem
from sota_fast.report import charts, galleries
from sota_fast.report.page import write_report
from sota_fast.solver.model import Texts
from sota_fast.team import Team

MARKUP = '"><img src=x onerror=alert(1)><script>alert(2)<'


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium or Chrome")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=browser) as chromium:
        yield chromium.new_page(offline=True)


@pytest.mark.usefixtures("loaded_models")
def test_the_page_in_a_browser(classify, make_images, page, tmp_path):
    """One of the greens is slightly more red than green, but lies with its class."""
    reds = {f"red/{n}{MARKUP}\udce9.png": f"rgb(250, {5 * n}, 20)" for n in range(4)}
    greens = {f"green{MARKUP}/{n}.png": f"rgb({red}, 200, 20)" for n, red in enumerate((150, 160, 170, 203))}
    assert classify(make_images(reds | greens), "--report", "report.html", "--preset", "released").code == 0
    events = []
    for kind in "request", "dialog", "console", "pageerror":
        page.on(kind, lambda event: events.append(getattr(event, "url", event)))
    page.goto(address := (tmp_path / "report.html").as_uri())

    assert [event for event in events if not str(event).startswith("data:")] == [address]
    assert page.locator("script").count() == 0
    assert page.locator("dd").all_inner_texts()[3:] == ["1", "100.0%", "87.5%"]
    assert page.locator("#counts tbody th").all_inner_texts() == [f"green{MARKUP}", "red"]
    assert page.locator("#counts tbody td").all_inner_texts() == ["4", "3", "", "4", "5", ""]
    assert page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth)") == [96] * 9
    assert page.locator("#changed figure").get_attribute("title") == f"green{MARKUP}/3.png"
    assert page.locator("#changed figcaption").inner_text() == f"red\n→ green{MARKUP}"
    assert page.locator("#confusion tbody td").all_inner_texts() == ["4", "", "", "4"]
    assert (page.locator("#map svg").count(), page.locator("#map circle").count()) == (3, 24)
    assert page.eval_on_selector_all("polyline", "all => all.map(line => line.points.length)") == [10] * 3
    picture = page.locator("#class-1 img").first.get_attribute("src").partition(",")[2]
    assert Image.open(io.BytesIO(base64.b64decode(picture))).getpixel((48, 48)) == pytest.approx((250, 8, 20), abs=12)

    page.click("#counts a >> nth=1")
    assert page.url.endswith("#class-1")
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


@pytest.mark.usefixtures("loaded_models")
@pytest.mark.parametrize("count", [1, 6])
def test_one_image_or_copies_of_it(classify, make_images, tmp_path, count):
    run = classify(
        make_images({f"{n}.png": "red" for n in range(count)}), "--classes", "red,blue", "--report", "r.html"
    )
    assert run.code == 0, run.err
    text = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "too few different images" in text
    assert "Confusion" not in text
    assert str(tmp_path) not in text


@pytest.mark.usefixtures("loaded_models")
def test_a_store_whose_images_are_gone_shows_their_names(command, colour_folder, tmp_path):
    command("embed images --output store")
    shutil.rmtree(colour_folder)
    assert command("solve store --report r.html").code == 0
    assert "<div>red/0.png</div>" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_the_galleries_hold_each_classs_extremes():
    labels, confidence = torch.tensor([1] * 20 + [2] * 3), torch.arange(23.0)
    assert galleries.class_galleries(labels, confidence, 3) == [
        galleries.Gallery(1, 20, [19, 18, 17, 16, 15, 14], [0, 1, 2, 3, 4, 5]),
        galleries.Gallery(2, 3, [22, 21], [20]),
        galleries.Gallery(0, 0, [], []),
    ]


def test_a_large_confusion_matrix_keeps_the_classes_with_errors(monkeypatch):
    monkeypatch.setattr(charts, "MOST_CONFUSED", 2)
    truth, labels = torch.tensor([[0, 0], [1, 3], [1, 3], [1, 1], [3, 2], [3, 1], [-1, 0]]).T
    assert charts.confusion(truth, labels, 4) == charts.Confusion([1, 3], [[1, 2, 0], [1, 0, 1]])


@pytest.mark.parametrize("classes", [92, 5000])  # the most large thumbnails, and the most small ones
def test_a_million_images_of_noise_with_long_names_stay_under_20_mb(tmp_path, monkeypatch, classes):
    count, generator = 1_000_000, torch.Generator().manual_seed(0)
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 2, (96, 96, 3), np.uint8) * 255)
    monkeypatch.setattr(galleries, "read_image", lambda path, side: noise.crop((0, 0, side, side)))
    monkeypatch.setattr(charts.TSNE, "fit_transform", lambda self, points: points[:, :2])  # seconds, and no bytes
    small = Problem(["a"], [torch.randn(20, 4, generator=generator)], [Texts(0, torch.eye(4), 100.0)])
    labels, zero_shot, truth = torch.randint(classes, (3, count), generator=generator)
    features, name = [torch.randn(count, 4, generator=generator)], '"' * 300
    result = replace(
        solve_problem(small, Team(), 1, False),
        problem=replace(small, features=features, folder=tmp_path, paths=[name] * count, truth=truth),
        classes=[name] * classes,
        ranked=labels[:, None],
        confidence=torch.rand(count, generator=generator),
        zero_shot=zero_shot,
    )
    write_report(tmp_path / "report.html", result, "adaptive")
    assert 5e6 < (tmp_path / "report.html").stat().st_size < 20e6
