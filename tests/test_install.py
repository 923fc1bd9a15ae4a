"""The package, installed outside the checkout with the base dependencies only."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from PIL import Image

from tests.support.video import read_clip, write_clip

ROOT = Path(__file__).parents[1]
PROGRAM = """
import importlib.resources, importlib.util, sys
from PIL import Image
from sdk import Upscaler

assert not importlib.util.find_spec("torch") and (importlib.resources.files("sdk") / "py.typed").is_file()
up = Upscaler("dtsn_x4.plan", device="cpu")
assert up.info.stages == ("deterministic", "stochastic", "fusion")
up.run(Image.open("photo.png")).save(sys.argv[1])
"""


def build_wheel(directory):
    subprocess.run([sys.executable, "-m", "build", "--outdir", directory, ROOT], check=True, capture_output=True)
    return next(directory.glob("*.whl"))


def create_git_url(directory):
    """Return the URL of a new repository that holds this tree, whether or not the tree is in one."""
    shutil.copytree(ROOT, directory, ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache", "runs"))
    for arguments in ("init -q", "add -A", "-c user.name=test -c user.email=test@example.com commit -qm tree"):
        subprocess.run(["git", *arguments.split()], cwd=directory, check=True)
    return f"git+{directory.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("package", [build_wheel, create_git_url])
def test_base_install_upscales_and_exports(tmp_path, sample_image, package):
    def run(program, *arguments, **options):
        return subprocess.run([tmp_path / "env" / "bin" / program, *arguments], cwd=tmp_path, text=True, **options)

    venv.create(tmp_path / "env", with_pip=True)
    run("pip", "install", "--quiet", "--no-compile", package(tmp_path / "package"), check=True)
    Image.fromarray(sample_image).save(tmp_path / "photo.png")

    run("python", "-c", PROGRAM, "shipped.png", check=True)
    run("sr-export", "--stage", "fusion", check=True)
    assert (tmp_path / "dtsn_x4.onnx").exists()
    run("python", "-c", PROGRAM, "exported.png", check=True)
    run("sr-upscale", "photo.png", write_clip(tmp_path / "clip.mp4"), "--device", "cpu", check=True)
    results = [Image.open(tmp_path / name) for name in ("shipped.png", "exported.png", "upscaled/photo.png")]
    assert {result.size for result in results} == {(208, 160)}
    assert len({result.tobytes() for result in results}) == 1
    assert read_clip(tmp_path / "upscaled" / "clip.mp4").indices == list(range(12))

    process = run("sr-train", "--stage", "deterministic", "--data", ".", capture_output=True)
    assert process.returncode == 1 and "[train] extra" in process.stderr and "Traceback" not in process.stderr
