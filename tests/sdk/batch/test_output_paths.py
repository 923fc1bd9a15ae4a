from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sdk import OptionError
from sdk.batch.output_paths import plan_batch

names = st.builds(
    lambda stem, suffixes: stem + "".join(suffixes),
    st.sampled_from("ab"),
    st.lists(st.sampled_from([".png", ".jpg", ".pcx", ".psd", ".tif", ".avi", ".mp4"]), min_size=1, max_size=3),
)


def create_files(directory, file_names):
    for name in file_names:
        (directory / name).touch()
    return [str(directory)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sets(names, max_size=12), st.sampled_from([None, "png", "mp4"]))
def test_plan_batch_gives_each_input_a_distinct_output(tmp_path_factory, file_names, output_format):
    file_names |= {"a.png", "a.mp4"}
    tasks = plan_batch(create_files(tmp_path_factory.mktemp("in"), file_names), "out", output_format).tasks
    assert {task.source.name for task in tasks} == file_names
    assert len({task.output_path for task in tasks}) == len(file_names)


@pytest.mark.parametrize(
    ("output_format", "expected"),
    [
        (None, ["a.gif", "b.tif", "c.mp4"]),
        ("WebP", ["a.webp", "b.webp", "c.mp4"]),
        ("mkv", ["a.mkv", "b.tif", "c.mkv"]),
    ],
)
def test_plan_batch_applies_format_to_files_it_can_store(tmp_path, output_format, expected):
    tasks = plan_batch(create_files(tmp_path, ["a.gif", "b.psd", "c.avi"]), "out", output_format).tasks
    assert [task.output_path for task in tasks] == [Path("out", name) for name in expected]
    assert [task.is_video for task in tasks] == [output_format == "mkv", False, True]


def test_plan_batch_rejects_image_format_for_videos(tmp_path):
    with pytest.raises(OptionError, match="inputs are videos"):
        plan_batch(create_files(tmp_path, ["a.avi"]), "out", "png")


@pytest.mark.parametrize(
    ("input_names", "output_name"),
    [(["rtsp://user:secret@camera.invalid/a"], "out"), (["a.mp4", "b.mp4"], "srt://camera.invalid?passphrase=secret")],
)
def test_plan_batch_omits_url_credentials_from_errors(tmp_path, monkeypatch, input_names, output_name):
    monkeypatch.chdir(tmp_path)
    create_files(tmp_path, ["a.mp4", "b.mp4"])
    with pytest.raises(OptionError, match=r"camera\.invalid") as error:
        plan_batch(input_names, output_name)
    assert "secret" not in str(error.value)
