"""Live input, pipes and URLs. Every server is a thread of the test on the loopback interface."""

import base64
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from sdk import InputError, OptionError, upscale_video
from sdk.video import av_io
from sdk.video.containers import parse_location
from tests.support.video import make_indexed_frame, read_clip, write_clip

COMMAND = [sys.executable, "-m", "sdk.commands.upscale", "-m", "fast_x2"]
TIMEOUT_SECONDS = 60
SECRETS = ("alice", "hunter2", "streamkey", "t0ken")


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.delenv("http_proxy", raising=False)


@pytest.fixture
def http_server(tmp_path):
    """Serves `tmp_path`, and records the `Authorization` header of each request."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            server.authorizations.append(self.headers["Authorization"])

        def do_GET(self):
            if "streamkey" in self.path and not self.headers["Authorization"]:
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Basic realm="test"')
                self.end_headers()
            else:
                super().do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.authorizations, server.address = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(TIMEOUT_SECONDS)
        yield server


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as executor:
        yield executor


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    return path


def get_url(listener):
    return f"tcp://127.0.0.1:{listener.getsockname()[1]}"


def send_and_stall(listener, data, is_done):
    with listener.accept()[0] as connection:
        connection.sendall(data)
        is_done.wait(TIMEOUT_SECONDS)


@pytest.mark.parametrize(("source", "target"), [("ts", "mp4"), ("mkv", "mkv"), ("nut", "ts")])
def test_live_input_keeps_frames_and_audio(upscale_file, tmp_path, pool, fifo, source, target):
    pool.submit(fifo.write_bytes, write_clip(tmp_path / f"in.{source}", 50, audio="aac").read_bytes())
    actual = upscale_file(fifo, f"out.{target}")
    assert (actual.indices, set(np.diff(actual.times).round())) == (list(range(50)), {40})
    assert actual.audio_duration == pytest.approx(2, abs=0.05)
    assert actual.get_tone_position(actual.frames[25].time) == pytest.approx(1, abs=0.05)


def test_live_input_takes_start_and_duration(upscale_file, tmp_path, pool, listener):
    data, is_done = write_clip(tmp_path / "in.ts", 150, audio="aac").read_bytes(), threading.Event()
    pool.submit(send_and_stall, listener, data, is_done)
    actual = upscale_file(get_url(listener), start=1, duration=0.4)
    is_done.set()
    assert actual.indices == list(range(25, 35)) and actual.audio_duration == pytest.approx(0.4, abs=0.03)


def test_live_interlaced_input_is_deinterlaced(upscale_file, tmp_path, pool, fifo, sample_image):
    images = [np.roll(sample_image, 4 * index, 1) for index in range(30)]
    for index, image in enumerate(images):
        image[1::2] = np.roll(sample_image, 4 * index + 2, 1)[1::2]
    data = write_clip(tmp_path / "in.ts", images, options={"flags": "+ildct"}, audio="mp2").read_bytes()
    pool.submit(fifo.write_bytes, data)
    actual = upscale_file(fifo, "out.mkv")
    assert (len(actual.frames), set(np.diff(actual.times).round())) == (60, {20})


def test_live_input_writes_image_sequence(upscaler, tmp_path, pool, fifo):
    pool.submit(fifo.write_bytes, write_clip(tmp_path / "in.ts").read_bytes())
    upscale_video(fifo, tmp_path / "%d.png", upscaler=upscaler)
    assert [read_clip(tmp_path / f"{number}.png").indices for number in (1, 2, 3)] == [[0], [1], [2]]


def test_url_output_is_mpeg_ts(upscaler, tmp_path, pool, listener):
    def receive():
        with listener.accept()[0] as connection, connection.makefile("rb") as file:
            (tmp_path / "out.ts").write_bytes(file.read())

    received = pool.submit(receive)
    upscale_video(write_clip(tmp_path / "in.mp4", 60, audio="aac"), get_url(listener), upscaler=upscaler)
    received.result()
    actual = read_clip(tmp_path / "out.ts")
    assert (actual.indices, actual.codecs) == (list(range(60)), ["h264", "aac"])
    assert any(frame.key_frame for frame in actual.frames[1:51])


def test_interrupt_leaves_playable_output(upscale_file, tmp_path, pool, listener):
    def interrupt(done, total):
        if done == 30:
            raise KeyboardInterrupt

    is_done = threading.Event()
    pool.submit(send_and_stall, listener, write_clip(tmp_path / "in.ts", 100, audio="aac").read_bytes(), is_done)
    with pytest.raises(KeyboardInterrupt):
        upscale_file(get_url(listener), progress=interrupt)
    is_done.set()
    actual = read_clip(tmp_path / "out.mp4")
    assert actual.indices == list(range(30)) and actual.audio_duration > 0.8
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.ts", "out.mp4"]


def test_stalled_input_times_out_and_keeps_frames(upscale_file, tmp_path, pool, listener, monkeypatch):
    monkeypatch.setattr(av_io, "NETWORK_TIMEOUT_SECONDS", 0.5)
    (tmp_path / "out.mp4").write_text("old")
    is_done = threading.Event()
    pool.submit(send_and_stall, listener, write_clip(tmp_path / "in.ts", 100).read_bytes(), is_done)
    with pytest.raises(InputError, match="timed out"):
        upscale_file(get_url(listener))
    is_done.set()
    assert read_clip(tmp_path / "out.incomplete.mp4").indices[:90] == list(range(90))
    assert (tmp_path / "out.mp4").read_text() == "old"


def test_url_credentials_are_used_and_never_shown(upscale_file, upscaler, tmp_path, http_server, listener, caplog):
    caplog.set_level(logging.DEBUG)
    (tmp_path / "streamkey").mkdir()
    data = write_clip(tmp_path / "streamkey" / "in.mkv", 100, options={"g": "1"}).read_bytes()
    (tmp_path / "streamkey" / "truncated.mkv").write_bytes(data[: len(data) // 2])
    (tmp_path / "streamkey" / "text.mkv").write_text("words")
    url, output = f"http://alice:hunter2@{http_server.address}/streamkey/{{}}.mkv?key=t0ken", tmp_path / "out.mp4"
    assert upscale_file(url.format("in"), duration=0.2).indices == list(range(5))
    assert f"Basic {base64.b64encode(b'alice:hunter2').decode()}" in http_server.authorizations
    listener.shutdown(socket.SHUT_RDWR)  # The port stays bound and refuses connections.
    refusing_url = f"tcp://alice:hunter2@127.0.0.1:{listener.getsockname()[1]}/streamkey"
    jobs = [(url.format(name), output) for name in ("missing", "text", "truncated")]
    texts = [output.read_bytes().decode("latin-1")]
    for source, target in [*jobs, (refusing_url, output), (tmp_path / "streamkey" / "in.mkv", refusing_url)]:
        with pytest.raises((InputError, OptionError), match=r"127\.0\.0\.1") as caught:
            upscale_video(source, target, upscaler=upscaler)
        texts += traceback.format_exception(caught.value.with_traceback(None))
    assert not [secret for secret in SECRETS if secret in "".join([*texts, caplog.text])]


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("rtsp://alice:hunter2@camera.invalid:554/streamkey?key=t0ken", "rtsp://camera.invalid:554/..."),
        ("rtsp://alice:hunter2/x@camera.invalid/1", "rtsp://..."),
        ("http://alice:x@hunter2@camera.invalid", "http://camera.invalid"),
        ("srt://camera.invalid:9000?passphrase=t0ken", "srt://camera.invalid:9000/..."),
    ],
)
def test_url_text_omits_credentials(address, expected):
    assert (str(parse_location(address)), repr(parse_location(address))) == (expected, "Url()")


def format_hls(*segments):
    entries = "".join(f"#EXTINF:2,\n{segment}\n" for segment in segments)
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n{entries}#EXT-X-ENDLIST\n"


@pytest.mark.parametrize("name", ["list.m3u8", "list.ffconcat", "list.mp4", "mixed.m3u8", "fifo"])
def test_local_playlist_cannot_open_network_address(upscale_file, tmp_path, http_server, pool, name):
    write_clip(tmp_path / "a.ts", 50)
    url = f"http://{http_server.address}/a.ts"
    text = (
        f"ffconcat version 1.0\nfile {url}\n" if "ffconcat" in name else format_hls(*["a.ts"] * ("mixed" in name), url)
    )
    if name == "fifo":
        os.mkfifo(tmp_path / name)
    written = pool.submit((tmp_path / name).write_text, text)
    assert name == "fifo" or written.result()
    with pytest.raises(InputError):
        upscale_file(tmp_path / name)
    assert not http_server.authorizations


def test_playlist_of_own_origin_is_read(upscale_file, tmp_path, http_server):
    write_clip(tmp_path / "a.ts", 50)
    write_clip(tmp_path / "b.ts", [make_indexed_frame(index) for index in range(50, 100)])
    (tmp_path / "list.m3u8").write_text(format_hls("a.ts", "b.ts"))
    for source in (tmp_path / "list.m3u8", f"http://{http_server.address}/list.m3u8"):
        assert upscale_file(source).indices == list(range(100))


def test_served_playlist_cannot_open_local_file(upscale_file, tmp_path, http_server):
    (tmp_path / "list.m3u8").write_text(format_hls(write_clip(tmp_path / "a.ts", 50).as_uri()))
    with pytest.raises(InputError):
        upscale_file(f"http://{http_server.address}/list.m3u8")
    assert len(http_server.authorizations) == 1


def test_master_playlist_gives_largest_variant(upscale_file, tmp_path, http_server):
    lines = ["#EXTM3U"]
    for width in (48, 96, 64):
        write_clip(tmp_path / f"{width}.ts", [make_indexed_frame(1, width // 2, width)] * 50, audio="aac")
        (tmp_path / f"{width}.m3u8").write_text(format_hls(f"{width}.ts"))
        lines += [f"#EXT-X-STREAM-INF:BANDWIDTH={width}000", f"{width}.m3u8"]
    (tmp_path / "master.m3u8").write_text("\n".join(lines))
    actual = upscale_file(f"http://{http_server.address}/master.m3u8")
    assert (len(actual.frames), actual.frames[0].width, actual.codecs) == (50, 192, ["h264", "aac"])


def test_y4m_frame_is_written_before_next_arrives(upscaler, tmp_path, pool, fifo):
    os.mkfifo(output := tmp_path / "out.y4m")
    job = pool.submit(upscale_video, fifo, output, upscaler=upscaler)
    with fifo.open("wb", 0) as source:
        source.write(b"YUV4MPEG2 W16 H16 F30000:1001 Ip C420mpeg2\nFRAME\n" + bytes([128] * 384))
        with pool.submit(output.open, "rb").result(TIMEOUT_SECONDS) as sink:
            assert sink.readline().startswith(b"YUV4MPEG2 W32 H32 F30000:1001")
            for _ in range(3):
                assert pool.submit(sink.read, 6 + 1536).result(TIMEOUT_SECONDS).startswith(b"FRAME\n")
                source.write(b"FRAME\n" + bytes([128] * 384))
            source.close()
            job.result(TIMEOUT_SECONDS)


@pytest.mark.slow
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv444p10le"])
def test_command_pipes_y4m(tmp_path, pixel_format):
    options = {"codec": "wrapped_avframe", "pixel_format": pixel_format, "container_options": {"strict": "unofficial"}}
    data = write_clip(tmp_path / "in.y4m", **options).read_bytes()
    process = subprocess.run([*COMMAND, "-", "-o", "-"], input=data, capture_output=True, check=True)
    (tmp_path / "out.y4m").write_bytes(process.stdout)
    assert process.stdout.startswith(b"YUV4MPEG2 W96 H64 F25:1") and b"12 frames" in process.stderr
    actual = read_clip(tmp_path / "out.y4m")
    assert (actual.indices, actual.frames[0].format.name) == (list(range(12)), pixel_format)


@pytest.mark.slow
def test_command_pipes_mpeg_ts(tmp_path):
    path = write_clip(tmp_path / "in.mkv", audio="aac")
    for arguments in (["-"], [path, "--format", "ts"]):
        output = subprocess.check_output([*COMMAND, *arguments, "-o", "-"], input=path.read_bytes())
        (tmp_path / "out.ts").write_bytes(output)
        actual = read_clip(tmp_path / "out.ts")
        assert (actual.indices, actual.codecs) == (list(range(12)), ["h264", "aac"])


@pytest.mark.slow
def test_command_ends_when_pipe_reader_exits(tmp_path):
    data = write_clip(tmp_path / "in.y4m", codec="wrapped_avframe").read_bytes()
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "-", "-o", "-"], **pipes) as process:
        process.stdout.close()
        process.stdin.write(data)
        process.stdin.flush()  # It stays open, as that of a live source would.
        assert process.wait(TIMEOUT_SECONDS) == 1
        assert b"Traceback" not in process.stderr.read()


@pytest.mark.slow
def test_command_saves_output_at_ctrl_c_while_input_stalls(tmp_path):
    images = list(np.random.default_rng(0).integers(256, size=(250, 32, 48, 3), dtype=np.uint8))
    data = write_clip(tmp_path / "in.ts", images, audio="aac").read_bytes()
    pipes = dict.fromkeys(["stdin", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "-", "-o", tmp_path / "out.mp4"], **pipes) as process:
        process.stdin.write(data)  # It returns when all but a pipe buffer of the clip has been decoded.
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT_SECONDS) != 0
        assert b"Traceback" not in process.stderr.read()
    actual = read_clip(tmp_path / "out.mp4")
    assert len(actual.frames) > 50 and actual.audio_duration > 2
