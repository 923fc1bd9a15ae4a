"""The HTTP server example, run as a process on loopback."""

import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sdk import Upscaler

httpx = pytest.importorskip("httpx")


@pytest.fixture(scope="module")
def client(tiny_model_path):
    command = [sys.executable, Path(__file__).parents[1] / "examples" / "http_server.py", tiny_model_path, "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(match[0] for line in server.stderr if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.kill()


def encode_png(image):
    image.save(output := io.BytesIO(), "PNG")
    return output.getvalue()


def test_server_returns_the_upscaled_image(client, tiny_model_path, sample_image):
    response = client.post("/upscale", content=encode_png(Image.fromarray(sample_image)))
    assert (response.status_code, response.headers["content-type"]) == (200, "image/png")
    np.testing.assert_array_equal(Image.open(io.BytesIO(response.content)), Upscaler(tiny_model_path).run(sample_image))


def test_server_rejects_oversized_and_invalid_uploads(client, sample_image):
    valid = encode_png(Image.fromarray(sample_image))
    for content, status, message in (
        (iter([bytes(1_000_000)] * 21), 413, "bytes"),
        (encode_png(Image.new("1", (3000, 3000))), 413, "pixels"),
        (valid[:2000], 400, "complete"),
        (b"", 400, "complete"),
    ):
        response = client.post("/upscale", content=content)
        assert response.status_code == status and message in response.json()["detail"]
    assert client.post("/upscale", content=valid).status_code == 200
