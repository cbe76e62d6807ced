"""The page in real Chromium. Set JAXSTREAM_SCREENSHOTS to a folder to keep pictures of it."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

pytest.importorskip("gradio")
pytest.importorskip("playwright")

from playwright.sync_api import expect, sync_playwright

from jaxstream.data.video import probe
from jaxstream.errors import UserError
from jaxstream.serve import serve
from tests.test_reel import write_scale
from tests.test_watch import QUICK, write_model

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
expect.set_options(timeout=180_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    (folder / "private.txt").write_text("private")
    command = [sys.executable, "-m", "jaxstream.serve", write_model(folder / "model"), *QUICK, "--port", "0"]
    command += ["--window", "64", "--trigger", "total", "--threshold", "3"]
    # Settings that a user may have for other Gradio programs must not reach this one.
    environment = os.environ | {"GRADIO_ALLOWED_PATHS": str(folder), "TMPDIR": str(folder)}
    environment["PYTHONPATH"] = str(Path(__file__).parents[1])
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=folder, env=environment) as process:
        try:
            said = []
            for line in process.stderr:
                said.append(line)
                if line.startswith("Open "):
                    break
            assert said[-1].startswith("Open "), "".join(said)
            yield said[-1].split()[1], folder, process
        finally:
            process.terminate()
        assert "Traceback" not in (log := process.communicate()[1]), log
    assert not list(folder.glob("jaxstream-page-*"))


@pytest.fixture(scope="module")
def browser():
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]
    flags += ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def visit(browser, server):
    contexts, outside = [], []

    def refuse(route):
        outside.append(route.request.url)
        route.abort()

    def open_page():
        contexts.append(browser.new_context(viewport={"width": 1280, "height": 900}))
        contexts[-1].set_default_timeout(180_000)
        contexts[-1].route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), refuse)
        page = contexts[-1].new_page()
        page.goto(server[0])
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not outside


def photograph(page, name):
    if folder := os.environ.get("JAXSTREAM_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


def start(page, video, query):
    page.get_by_label("Query").fill(query)
    page.locator("#video input[type=file]").set_input_files(video)
    page.locator("#video video").wait_for(state="attached")
    page.get_by_label("Reel length in seconds").fill("4")
    page.get_by_role("button", name="Watch", exact=True).click()


def test_two_visitors_from_upload_to_reel(visit, tmp_path):
    page, other = visit(), visit()
    start(page, write_scale(tmp_path / "long.mp4"), "<b>red</b>")
    start(other, write_scale(tmp_path / "short.mp4", seconds=3), "blue")
    expect(page.get_by_label("Status")).to_have_value("Watched 24 frames")
    expect(other.get_by_label("Status")).to_have_value("Watched 6 frames")
    expect(page.get_by_label("Replies")).to_have_value(re.compile(r"^0:\d\d\.\d  "))
    expect(page.locator("#curves canvas, #curves svg.marks").first).to_be_visible()

    peak = page.locator("#peaks label").last
    seconds = float(re.search(r"0:(\S+)", peak.inner_text())[1])
    page.locator("#video video").evaluate("video => video.currentTime = 0.3")
    peak.click()
    page.wait_for_function("at => document.querySelector('#video video').currentTime === at", arg=seconds)

    page.locator("#reel video").evaluate("video => video.play()")
    plays = "v => v.currentTime > 0.5 && v.videoWidth && v.webkitAudioDecodedByteCount"
    page.wait_for_function(plays, arg=page.locator("#reel video").element_handle())
    photograph(page, "reel")
    for visitor, length in ((page, 4), (other, 3)):
        with visitor.expect_download() as download:
            visitor.get_by_text("Download the reel").click()
        assert probe(download.value.path()).duration == length


def test_a_bad_upload_gets_a_message_as_text(visit, tmp_path):
    page, notes = visit(), tmp_path / "a&amp;b.mp4"
    notes.write_text("not a video")
    page.get_by_role("button", name="Watch", exact=True).click()
    expect(page.get_by_text("upload a video first")).to_be_visible()
    start(page, notes, "red")
    expect(page.get_by_text(re.compile(r"^a\S+b\.mp4: not a video"))).to_be_visible()
    photograph(page, "error")


def test_the_webcam(visit):
    page = visit()
    page.get_by_label("Query").fill("red")
    page.get_by_role("tab", name="Webcam").click()
    page.get_by_text("Click to Access Webcam").click()
    page.locator("#webcam").get_by_text("Record").click()
    try:
        expect(page.get_by_label("Replies")).to_have_value(re.compile(r"^\d:\d\d\.\d  "))
    finally:
        photograph(page, "webcam")


def test_it_listens_on_loopback_and_serves_no_other_file(visit, server):
    url, folder, process = server
    listening = [c.laddr for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"]
    assert listening == [("127.0.0.1", urlsplit(url).port)]
    request = visit().request
    for path in (folder / "private.txt", "private.txt", folder / "model" / "tokenizer.json"):
        assert request.get(f"{url}/gradio_api/file={path}").status == 403
    assert request.get(f"{url}/config").json()["analytics_enabled"] is False


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="cannot be used"):
        serve("any", port=taken.getsockname()[1])
