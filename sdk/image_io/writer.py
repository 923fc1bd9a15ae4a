"""Writing image files: adapting an image to an output format, and encoding it."""

from collections.abc import Sequence
from dataclasses import replace
from pkgutil import resolve_name

from sdk.errors import InputError
from sdk.image_io.arrays import expand_gray, is_gray, is_opaque, split_alpha
from sdk.image_io.color import ColorSpace, convert_to_srgb, resolve_icc_profile
from sdk.image_io.formats import JPEG, PNG, ImageFormat
from sdk.image_io.image import DecodedImage
from sdk.image_io.jpeg import MAX_EXIF_SIZE


def validate_output_sizes(sizes: Sequence[tuple[int, int]], image_format: ImageFormat) -> None:
    """Raise `InputError` if `image_format` cannot store frames of these heights and widths."""
    side_length = max(map(max, sizes))
    if side_length > image_format.max_side_length:
        raise InputError(
            f"The output has a side of {side_length} pixels, and {image_format.name} stores at most "
            f"{image_format.max_side_length}. Use --format tiff, or a smaller --scale."
        )


def convert_for_format(image: DecodedImage, image_format: ImageFormat) -> DecodedImage:
    """Return `image` with only the channels, color space and metadata that `image_format` stores.

    Call this before upscaling, so that an unsuitable format is rejected early. Metadata that the format cannot store is
    listed in `metadata.omitted_labels`.

    Raises:
        InputError: The format would lose frames, transparency, color or dynamic range.
    """
    _validate_content(image, image_format)
    metadata = image.metadata.restrict_to_format(image_format.name, image_format.metadata_fields)
    if image_format == JPEG and len(metadata.exif or b"") > MAX_EXIF_SIZE:
        metadata = metadata.omit_field("exif")
    image = _convert_color_space(replace(image, metadata=metadata), image_format)
    frames = image.frames
    if not (image_format.supports_alpha or image.is_cmyk):
        frames = [split_alpha(frame)[0] for frame in frames]
    return replace(image, frames=frames)


def get_output_bit_depth(image: DecodedImage, image_format: ImageFormat) -> int:
    """Return the bits per sample that `encode_image` stores. It is lower than the input's only if it must be."""
    if image.durations_ms:
        return 8
    if image_format.max_bit_depth == 12 and image.bit_depth > 12:
        return 10
    return min(image.bit_depth, image_format.max_bit_depth)


def encode_image(image: DecodedImage, image_format: ImageFormat, quality: int | None = None) -> bytes:
    """Encode a result of `convert_for_format`, whose frames may have been resized.

    Args:
        image: The frames and their metadata. The orientation, size and thumbnail in the metadata are updated.
        image_format: The output format.
        quality: From 1 to 100, for lossy formats. `None` is 95, or lossless for a WebP from a lossless input.
    """
    frames = image.frames if image_format.supports_gray else [expand_gray(frame) for frame in image.frames]
    image = replace(image, frames=frames, metadata=image.metadata.update_geometry(*frames[0].shape[:2]))
    try:
        return resolve_name(image_format.encoder)(image, image_format, quality)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"The {image_format.name} encoder failed ({error}). Use --format png or tiff.") from error


def _validate_content(image: DecodedImage, image_format: ImageFormat) -> None:
    name, frames, color_space = image_format.name, image.frames, image.color_space
    is_animated = bool(image.durations_ms)
    if len(frames) > 1 and not (image_format.supports_animation if is_animated else image_format.supports_pages):
        alternative = "webp" if is_animated else "tiff"
        raise InputError(f"The image has {len(frames)} frames, which {name} cannot store. Use --format {alternative}.")
    if not (image_format.supports_alpha or image.is_cmyk or all(map(is_opaque, frames))):
        raise InputError(f"The image has transparency, which {name} cannot store. Use --format png.")
    if not (image_format.supports_rgb or is_gray(frames[0])):
        raise InputError(f"The image has color, which {name} cannot store. Use --format png.")
    is_narrow_range = color_space.png_chunks.get(b"cICP", b"").endswith(b"\0")
    stores_cicp = image_format == PNG or (image_format.supports_cicp and not is_animated and not is_narrow_range)
    if (color_space.requires_cicp or is_narrow_range) and not stores_cicp:
        raise InputError(
            f"The image is HDR or otherwise depends on its CICP codes {color_space.cicp}, which {name} cannot store. "
            "Use --format png."
        )


def _convert_color_space(image: DecodedImage, image_format: ImageFormat) -> DecodedImage:
    """Keep the color description if the format stores it, else embed an equivalent profile, else convert to sRGB."""
    color_space, first = image.color_space, image.frames[0]
    stores_cicp = image_format.supports_cicp and not image.durations_ms
    if (
        (image_format == PNG and color_space.png_chunks)
        or (image_format != PNG and stores_cicp and color_space.cicp)
        or (image_format == JPEG and color_space.is_adobe_rgb and image.metadata.exif)
    ):
        return image
    icc_profile = resolve_icc_profile(color_space, first)
    stores_color_model = (
        image_format.supports_cmyk if image.is_cmyk else image_format.supports_gray or not is_gray(first)
    )
    if image_format.supports_icc and stores_color_model:
        return replace(image, color_space=ColorSpace(icc_profile, color_space.cicp if image_format == PNG else None))
    frames = [convert_to_srgb(frame, icc_profile, is_cmyk=image.is_cmyk) for frame in image.frames]
    return replace(image, frames=frames, is_cmyk=False, color_space=ColorSpace())
