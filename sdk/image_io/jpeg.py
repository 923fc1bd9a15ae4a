"""JPEG. Pillow codes the pixels, and the application segments are copied here."""

import hashlib
import struct
from dataclasses import replace
from typing import Any

from sdk.image_io.formats import JPEG, ImageFormat
from sdk.image_io.image import DecodedImage
from sdk.image_io.metadata.blocks import Metadata, NativeBlock
from sdk.image_io.metadata.exif import EXIF_PREFIX
from sdk.image_io.metadata.photoshop import pack_iptc_resource, parse_resources
from sdk.image_io.pillow import DEFAULT_QUALITY, PillowDecoder, save_with_pillow

_MAX_SEGMENT_SIZE = 65533
MAX_EXIF_SIZE = _MAX_SEGMENT_SIZE - len(EXIF_PREFIX)

_APP0, _APP1, _APP13, _COM = 0xE0, 0xE1, 0xED, 0xFE
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_EXTENDED_XMP_PREFIX = b"http://ns.adobe.com/xmp/extension/\0"
_PHOTOSHOP_PREFIX = b"Photoshop 3.0\0"
_ENCODER_SEGMENTS = ("APP0", "APP2", "APP14")
"""JFIF, the ICC profile, previews and the color transform: the encoder writes its own."""
_JUMBF_SEGMENT = "APP11"
_PREVIEW_TYPE_PREFIX = "Large Thumbnail"
_EXTENDED_XMP_STUB = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description rdf:about="" xmlns:xmpNote="http://ns.adobe.com/xmp/note/" xmpNote:HasExtendedXMP="%s"/>'
    b"</rdf:RDF></x:xmpmeta>"
)


class JpegDecoder(PillowDecoder):
    """Decodes JPEG, and the first image of a multi-picture (MPO) file."""

    def read_metadata(self) -> Metadata:
        image: Any = self.image
        comments, resources, native_blocks, omitted_labels = [], [], [], []
        for name, payload in image.applist:
            if name == "COM":
                comments.append(payload)
            elif name == "APP13" and payload.startswith(_PHOTOSHOP_PREFIX):
                resources.append(payload.removeprefix(_PHOTOSHOP_PREFIX))
            elif name == _JUMBF_SEGMENT:  # Its signature covers the input's pixels.
                omitted_labels.append("C2PA manifest")
            elif name not in _ENCODER_SEGMENTS and not payload.startswith((EXIF_PREFIX, _XMP_PREFIX)):
                label = "extended XMP" if payload.startswith(_EXTENDED_XMP_PREFIX) else f"{name} segment"
                native_blocks.append(NativeBlock(JPEG.name, label, _APP0 + int(name.removeprefix("APP")), payload))
        metadata, photoshop = super().read_metadata(), parse_resources(b"".join(resources))
        secondary_images = getattr(image, "mpinfo", {}).get(0xB002, [])[1:]
        xmp = metadata.xmp or b""
        if b"hdrgm:" in xmp:
            omitted_labels.append("gain map")
        elif any(not entry["Attribute"]["MPType"].startswith(_PREVIEW_TYPE_PREFIX) for entry in secondary_images):
            omitted_labels.append("secondary images")
        if b"MotionPhoto" in xmp or b"MicroVideo" in xmp:
            omitted_labels.append("motion photo video")
        return replace(
            metadata,
            iptc=photoshop.iptc,
            photoshop_resources=photoshop.photoshop_resources,
            comments=tuple(comments),
            native_blocks=tuple(native_blocks),
            omitted_labels=tuple(omitted_labels),
        )


def encode_jpeg(image: DecodedImage, image_format: ImageFormat, quality: int | None) -> bytes:
    """Encode `image` as JPEG without chroma subsampling."""
    metadata = image.metadata
    data = save_with_pillow(
        image,
        "JPEG",
        quality=quality or DEFAULT_QUALITY,
        subsampling="4:4:4",
        icc_profile=image.color_space.icc_profile,
        dpi=metadata.dpi,
    )
    resources = (metadata.photoshop_resources or b"") + pack_iptc_resource(metadata.iptc)
    segments = [
        *_pack_segments(_APP1, EXIF_PREFIX, metadata.exif or b""),
        *_pack_xmp(metadata.xmp or b""),
        *(segment for block in metadata.native_blocks for segment in _pack_segments(block.key, b"", block.data)),
        *_pack_segments(_APP13, _PHOTOSHOP_PREFIX, resources),
        *(segment for comment in metadata.comments for segment in _pack_segments(_COM, b"", comment)),
    ]
    # Only the start-of-image marker and the JFIF segment may precede EXIF.
    position = 4 + int.from_bytes(data[4:6]) if data[3] == _APP0 else 2
    return b"".join([data[:position], *segments, memoryview(data)[position:]])


def _pack_segments(marker: int, prefix: bytes, payload: bytes) -> list[bytes]:
    capacity = _MAX_SEGMENT_SIZE - len(prefix)
    parts = (prefix + payload[start : start + capacity] for start in range(0, len(payload), capacity))
    return [struct.pack(">BBH", 0xFF, marker, len(part) + 2) + part for part in parts]


def _pack_xmp(xmp: bytes) -> list[bytes]:
    """Store a packet that exceeds one segment as extended XMP (XMP specification, part 3)."""
    if len(_XMP_PREFIX) + len(xmp) <= _MAX_SEGMENT_SIZE:
        return _pack_segments(_APP1, _XMP_PREFIX, xmp)
    digest = hashlib.md5(xmp, usedforsecurity=False).hexdigest().upper().encode()
    segments = _pack_segments(_APP1, _XMP_PREFIX, _EXTENDED_XMP_STUB % digest)
    capacity = _MAX_SEGMENT_SIZE - len(_EXTENDED_XMP_PREFIX) - len(digest) - 8
    for start in range(0, len(xmp), capacity):
        prefix = _EXTENDED_XMP_PREFIX + digest + struct.pack(">II", len(xmp), start)
        segments += _pack_segments(_APP1, prefix, xmp[start : start + capacity])
    return segments
