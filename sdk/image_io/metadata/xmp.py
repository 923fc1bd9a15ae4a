"""XMP packets. They are edited as text, so that everything else keeps its bytes."""

import re

_THUMBNAIL_START = re.compile(rb"<((?:xmp|xap):Thumbnails)\b[^<>]*(?<!/)>")


def update_xmp(xmp: bytes, height: int, width: int) -> bytes:
    """Return `xmp` with orientation 1, the given size and no thumbnails."""
    for names, value in (
        (rb"tiff:Orientation", 1),
        (rb"tiff:ImageWidth|exif:PixelXDimension", width),
        (rb"tiff:ImageLength|exif:PixelYDimension", height),
    ):
        # A property is an attribute, in either kind of quotes, or an element.
        xmp = re.sub(rb"""((?:%s)\s*(?:=\s*["']|>)\s*)\d+""" % names, rb"\g<1>%d" % value, xmp)
    if start := _THUMBNAIL_START.search(xmp):
        _, end_tag, remainder = xmp[start.end() :].partition(b"</%s>" % start[1])
        if end_tag:
            xmp = xmp[: start.start()] + remainder
    return xmp
