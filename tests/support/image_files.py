"""Builders and independent readers of image files."""

import io
import struct

import numpy as np
import pillow_heif
from PIL import Image

from sdk.image_io.png import read_chunks


def open_image(path):
    """Open `path` with Pillow, or with pillow-heif, without the SDK's reader."""
    if path.suffix == ".heic":
        return pillow_heif.open_heif(path).to_pillow()
    return Image.open(io.BytesIO(path.read_bytes()))


def save_image(pixels, path, **options):
    """Save an array or a PIL image by the suffix of `path`, and return `path`."""
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    if path.suffix == ".heic":
        pillow_heif.from_pillow(image).save(path, **{"enc_params": {"preset": "ultrafast"}} | options)
    else:
        image.save(path, **options)
    return path


def assert_upscaled(actual, original, scale=2, tolerance=4):
    """Assert that `actual`, downsampled by `scale`, has a mean error below `tolerance` code values."""
    assert actual.size == (scale * original.width, scale * original.height)
    downsampled = np.asarray(actual.resize(original.size, Image.Resampling.BOX), float)
    assert np.abs(downsampled - np.asarray(original)).mean() < tolerance


def list_png_chunks(path, *names):
    """Return the chunks of the given types, in order."""
    return [chunk for chunk in read_chunks(path.read_bytes()) if chunk[0] in names]


def pack_jpeg_segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def pack_photoshop_resource(resource_id, payload, name=b""):
    name_field = bytes([len(name)]) + name + bytes((len(name) + 1) % 2)
    return b"8BIM" + resource_id.to_bytes(2) + name_field + len(payload).to_bytes(4) + payload + bytes(len(payload) % 2)
