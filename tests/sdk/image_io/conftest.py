import cv2
import pytest

from sdk.batch.images import ImageOptions, upscale_image_file
from sdk.image_io.formats import get_image_format


def upsample_nearest(frame, size):
    return cv2.resize(frame, size[::-1], interpolation=cv2.INTER_NEAREST)


@pytest.fixture
def warnings():
    """The warnings of the latest `upscale_file` call."""
    return []


@pytest.fixture
def upscale_file(warnings):
    """Upsample a file by 2 with pixel repetition, and return the output path."""

    def upscale(source, suffix=None, **options):
        output_path = source.with_name(f"{source.name}.output{suffix or source.suffix}")
        output = upscale_image_file(upsample_nearest, 2, source, get_image_format(output_path), ImageOptions(**options))
        output_path.write_bytes(output.data)
        warnings[:] = output.warnings
        return output_path

    return upscale
