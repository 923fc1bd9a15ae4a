"""WebP."""

import struct

from sdk.image_io.formats import ImageFormat
from sdk.image_io.image import DecodedImage
from sdk.image_io.pillow import DEFAULT_QUALITY, PillowDecoder, save_with_pillow

_RIFF_HEADER_SIZE = 12
_CHUNK_HEADER = struct.Struct("<4sI")
_ANIMATION_FRAME_HEADER_SIZE = 16


class WebpDecoder(PillowDecoder):
    """Decodes WebP."""

    @property
    def is_lossy(self) -> bool:
        position = _RIFF_HEADER_SIZE
        while position + _CHUNK_HEADER.size <= len(self.data):
            name, length = _CHUNK_HEADER.unpack_from(self.data, position)
            if name == b"VP8 ":
                return True
            # An ANMF chunk contains the chunks of its frame.
            position += _CHUNK_HEADER.size + (_ANIMATION_FRAME_HEADER_SIZE if name == b"ANMF" else length + length % 2)
        return False


def encode_webp(image: DecodedImage, image_format: ImageFormat, quality: int | None) -> bytes:
    """Encode `image` as WebP: lossless if the input was and `quality` is `None`."""
    is_lossless = quality is None and not image.is_lossy
    return save_with_pillow(
        image,
        "WEBP",
        icc_profile=image.color_space.icc_profile,
        exif=image.metadata.exif,
        xmp=image.metadata.xmp,
        # In lossless mode, `quality` and `method` set the effort.
        **({"lossless": True, "quality": 25, "method": 1} if is_lossless else {"quality": quality or DEFAULT_QUALITY}),
    )
