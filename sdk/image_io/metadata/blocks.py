"""The metadata of an image, other than its color space."""

from dataclasses import dataclass, replace
from typing import Any

from sdk.image_io.metadata.exif import update_exif
from sdk.image_io.metadata.xmp import update_xmp

_FIELD_LABELS = {
    "exif": "EXIF",
    "xmp": "XMP",
    "iptc": "IPTC",
    "photoshop_resources": "Photoshop resources",
    "comments": "comment",
}


@dataclass(frozen=True)
class NativeBlock:
    """A block that only the format it was read from can store, such as a PNG text chunk."""

    format_name: str
    label: str
    """Identifies the block in log messages."""
    key: Any
    data: Any


@dataclass(frozen=True)
class Metadata:
    """Metadata blocks as they were stored."""

    exif: bytes | None = None
    """A TIFF structure, without the `Exif` prefix of JPEG."""
    xmp: bytes | None = None
    iptc: bytes | None = None
    """IPTC-IIM datasets."""
    photoshop_resources: bytes | None = None
    """Image resource blocks other than IPTC, such as clipping paths."""
    comments: tuple[bytes, ...] = ()
    dpi: tuple[float, float] | None = None
    """Horizontal and vertical."""
    native_blocks: tuple[NativeBlock, ...] = ()
    omitted_labels: tuple[str, ...] = ()
    """Content of the input that the output does not contain, such as a gain map."""

    def strip(self) -> "Metadata":
        """Return only what affects display: the resolution of non-square pixels."""
        return Metadata(dpi=self.dpi if self.dpi and self.dpi[0] != self.dpi[1] else None)

    def omit_field(self, name: str) -> "Metadata":
        """Return a copy without the field `name`, which is recorded in `omitted_labels`."""
        if not getattr(self, name):
            return self
        labels = (*self.omitted_labels, _FIELD_LABELS[name])
        return replace(self, omitted_labels=labels, **{name: getattr(Metadata, name)})

    def restrict_to_format(self, format_name: str, field_names: tuple[str, ...]) -> "Metadata":
        """Return a copy with only `field_names` and the native blocks of `format_name`."""
        labels = [block.label for block in self.native_blocks if block.format_name != format_name]
        metadata = replace(
            self,
            native_blocks=tuple(block for block in self.native_blocks if block.format_name == format_name),
            omitted_labels=(*self.omitted_labels, *labels),
        )
        for name in _FIELD_LABELS:
            if name not in field_names:
                metadata = metadata.omit_field(name)
        return metadata

    def update_geometry(self, height: int, width: int) -> "Metadata":
        """Return a copy that describes an upright image of this size, without thumbnails."""
        return replace(
            self,
            exif=self.exif and update_exif(self.exif, height, width),
            xmp=self.xmp and update_xmp(self.xmp, height, width),
        )
