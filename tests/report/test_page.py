import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from helpers import parse

import qsurgeon
from qsurgeon.commands import demo
from qsurgeon.report.charts import Axis, Bar, bars, channel_bars, level

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars --window-size=1000,3400"
)
# Green for a clear gain, orange for no passes and blue for the result; as OpenCV orders them.
COLOURS = {"good": (0x5C, 0x80, 0x12), "before": (0x2B, 0x82, 0xD9), "after": (0xC9, 0x63, 0x25)}


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    """The demo on fewer images, and its folder."""
    folder = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "CALIBRATION_SEEDS", range(1000, 1016))
        patch.setattr(demo, "EVALUATION_SEEDS", range(40))
        return qsurgeon.demo(output=folder), folder


def test_the_demo_recovers_most_of_the_loss_and_says_that_it_is_synthetic(shown):
    result, folder = shown
    report = result.report
    assert result.ok and report["metric"] == "mAP"
    assert report["final"] - report["baseline"] > 0.7 * (report["float"] - report["baseline"]) > 3
    assert "synthetic" in (folder / "report.html").read_text()
    assert qsurgeon.apply("none", folder / "detector.onnx", calib=folder / "calib.npy", score=False).tflite


def test_the_page_is_one_offline_file_with_every_section(shown):
    page = (shown[1] / "report.html").read_text()
    assert re.findall(r'<section id="(\w+)"', page) == [
        "scores",
        "predictions",
        "errors",
        "channels",
        "sites",
    ]
    assert all(link.startswith("data:image/") for link in re.findall(r'(?:href|src)="([^"]*)"', page))
    assert "<script" not in page and "url(" not in page
    charts = [ElementTree.fromstring(svg) for svg in re.findall(r"<svg.*?</svg>", page, re.DOTALL)]
    pictures = [chart for chart in charts if chart.get("class") == "picture"]
    assert len(pictures) == 9 and all(picture.find("g/rect") is not None for picture in pictures)


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_browser_draws_the_charts(shown, tmp_path):
    root = hasattr(os, "geteuid") and os.geteuid() == 0
    places = [f"--user-data-dir={tmp_path}", f"--screenshot={tmp_path / 'page.png'}"]
    command = [
        BROWSER,
        *FLAGS.split(),
        *["--no-sandbox"] * root,
        *places,
        (shown[1] / "report.html").as_uri(),
    ]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    image = cv2.imread(str(tmp_path / "page.png"))
    waterfall, lower = image[200:700], image[2000:]
    assert all((waterfall == colour).all(2).sum() > 500 for colour in COLOURS.values())
    assert all((lower == COLOURS[tone]).all(2).sum() > 5000 for tone in ("before", "after"))


@pytest.mark.parametrize(
    ("ending", "kind", "expected"),
    [
        ("y = GlobalAveragePool(a)", "classification", r"class \d \("),
        ("y = Relu(a)", "segmentation", "image/png"),
    ],
)
def test_classes_and_masks_are_drawn_too(tmp_path, ending, kind, expected):
    model = parse(f"net (float[1,3,16,16] x) => (float[] y) {{ a = Conv(x, w) {ending} }}", w=(5, 3, 1, 1))
    calib = np.random.default_rng(0).normal(size=(8, 3, 16, 16))
    qsurgeon.apply([], model, calib=calib, task={"kind": kind}, output=tmp_path)
    assert re.search(expected, (tmp_path / "report.html").read_text())


def test_a_gain_starts_where_the_last_bar_ended():
    chart = bars([level("before", 10), Bar("pass", 10, 30, "good", "+20", (25, 35))], 40, "", "")
    before, gained = chart["bars"]
    assert gained["x"] == before["end"] and gained["width"] == pytest.approx(
        2 * (chart["reference"] - gained["end"]), abs=0.3
    )
    assert gained["whisker"][0] < gained["end"] < gained["whisker"][1]


@pytest.mark.parametrize("values", [[0, 0], [100, 100], [1e-9, 2e-9], [-3e5, 7], [99.9999999, 100]])
def test_an_axis_has_a_few_distinct_ticks_for_any_values(values):
    ticks = Axis.covering(values, 0, 100).ticks()
    assert 2 <= len(ticks) <= 9 and all(0 <= place <= 100 for place, _ in ticks)
    assert len({label for _, label in ticks}) == len(ticks)


def test_of_many_channels_the_widest_is_always_drawn():
    high = [1.0] * 2000
    high[777] = 50.0
    chart = channel_bars({"low": [0.0] * 2000, "high": high})
    assert len(chart["bars"]) == 128 and any("channel 777" in bar["title"] for bar in chart["bars"])
