"""GIF, which counts repetitions after the first play."""

from sdk.image_io.arrays import is_opaque
from sdk.image_io.formats import ImageFormat
from sdk.image_io.image import DecodedImage
from sdk.image_io.pillow import PillowDecoder, save_with_pillow

_KEEP_FRAME, _RESTORE_BACKGROUND = 1, 2


class GifDecoder(PillowDecoder):
    """Decodes GIF."""

    @property
    def loop_count(self) -> int:
        repeat_count = self.info.get("loop")
        return 1 if repeat_count is None else repeat_count and repeat_count + 1


def encode_gif(image: DecodedImage, image_format: ImageFormat, quality: int | None) -> bytes:
    """Encode `image` as GIF."""
    is_animated = len(image.frames) > 1
    return save_with_pillow(
        image,
        "GIF",
        comment=b"\n".join(image.metadata.comments) or None,
        loop=max(image.loop_count - 1, 0) if is_animated and image.loop_count != 1 else None,
        # Transparent pixels would otherwise show the previous frame.
        disposal=_KEEP_FRAME if all(map(is_opaque, image.frames)) else _RESTORE_BACKGROUND,
    )
