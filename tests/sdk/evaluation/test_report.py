"""The HTML report in a real browser."""

import re
import shutil
import subprocess

import pytest
from PIL import Image

from sdk.commands.evaluate import main

DRAG_SCRIPT = """<script>
const divider = document.querySelector("input");
divider.value = 25;
divider.dispatchEvent(new Event("input", {bubbles: true}));
addEventListener("load", () => document.title += " " + [...document.images].map(image => image.naturalWidth));
</script>"""
CHROMIUM_FLAGS = (
    "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)


@pytest.mark.slow
def test_report_slider_clips_images_and_name_is_escaped(run_cli, tmp_path, sample_image):
    assert shutil.which("chromium"), "install chromium"
    Image.fromarray(sample_image).save(tmp_path / "<img src=x onerror=\"document.title='ran'\"> & $title.png")
    assert run_cli(main, tmp_path, "--no-lpips", "--html", tmp_path / "report.html")[0] == 0
    (page := tmp_path / "dragged.html").write_text((tmp_path / "report.html").read_text() + DRAG_SCRIPT)
    arguments = ["chromium", *CHROMIUM_FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(arguments, capture_output=True, text=True, timeout=120, check=True).stdout
    assert re.search(r"<title>1 image.* 52,52,52,52</title>", dom)
    assert "<h2>&lt;img src=x onerror=\"document.title='ran'\"&gt; &amp; $title.png</h2>" in dom
    clip_paths = dict(re.findall(r'<img alt="([^"]+)"[^>]*clip-path: inset\(([^)]+)\)', dom))
    assert (clip_paths["bicubic"], clip_paths["dtsn_x4"]) == ("0px 75% 0px 0%", "0px 0% 0px 25%")
