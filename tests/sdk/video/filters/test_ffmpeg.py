from fractions import Fraction

import av
import numpy as np
import pytest

from sdk import InputError, OptionError
from sdk.video.filters.graph_parser import FilterSpec, parse_filter_graph
from tests.support.video import write_clip


def test_parse_filter_graph_handles_labels_and_escapes():
    assert parse_filter_graph(r" [in] split [a][b]; [a] select='lt(n,2)'+eq(n\,5) , null@x [c] ;") == [
        FilterSpec("split", None, ["in"], ["a", "b"], is_chained=False),
        FilterSpec("select", "lt(n,2)+eq(n,5)", ["a"], [], is_chained=True),
        FilterSpec("null", None, [], ["c"], is_chained=False),
    ]


@pytest.mark.parametrize(
    ("filters", "size", "indices", "rate", "pixel_aspect"),
    [
        ("crop=48:16,negate", (96, 32), [255 - index for index in range(8)], 25, 1),
        ("fps=50", (96, 64), [index // 2 for index in range(16)], 50, 1),
        ("select='lt(n,3)'", (96, 64), [0, 1, 2], 25, 1),
        ("trim=end_frame=2", (96, 64), [0, 1], 25, 1),
        ("scale=64:32", (128, 64), list(range(8)), 25, Fraction(3, 4)),
        ("split[a][b];[b]vflip[c];[a][c]vstack", (96, 128), list(range(8)), 25, 1),
        ("split[a],vflip,[a]vstack,vflip", (96, 128), list(range(8)), 25, 1),
        ("format=gbrp10le,setsar=32/27", (96, 64), list(range(8)), 25, Fraction(32, 27)),
    ],
)
def test_filters_run_before_upscaling(upscale_file, tmp_path, filters, size, indices, rate, pixel_aspect):
    actual = upscale_file(write_clip(tmp_path / "in.mp4", 8), filters=filters)
    assert ((actual.frames[0].width, actual.frames[0].height), actual.indices) == (size, indices)
    assert set(np.diff(actual.times)) == {1000 / rate}
    with av.open(tmp_path / "out.mp4") as container:
        stream = container.streams.video[0]
        assert (stream.average_rate, stream.sample_aspect_ratio) == (rate, pixel_aspect)


@pytest.mark.parametrize(
    ("filters", "error", "message"),
    [
        ("crop=16:16,", OptionError, "syntax error"),
        ("corp=16:16", OptionError, "'corp'.*Try .*crop"),
        ("hqdn3d", OptionError, "lacks. Try atadenoise"),
        ("crop=wide=1", OptionError, "crop=wide=1"),
        ("crop=640:360", OptionError, "48×32"),
        ("split", OptionError, "got 1 and 2"),
        ("volume=2", OptionError, "volume=2"),
        ("select=0", InputError, "No frame"),
    ],
)
def test_invalid_filters_are_rejected(upscale_file, tmp_path, filters, error, message):
    with pytest.raises(error, match=message):
        upscale_file(write_clip(tmp_path / "in.mp4", 2), filters=filters)
