"""Boxes of the ISO base media file format, the container of AVIF and HEIC."""

import struct
from collections.abc import Iterator

_HEADER = struct.Struct(">I4s")
_FULL_BOX_HEADER_SIZE = 4
_LOCATION = struct.Struct(">HHHII")
"""An `iloc` entry of version 0 with one extent: item, data reference, extent count, offset and length."""


def iterate_boxes(data: bytes | memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and the payload of each box in `data`."""
    view, position = memoryview(data), 0
    while position + _HEADER.size <= len(view):
        size, name = _HEADER.unpack_from(view, position)
        start = position + _HEADER.size
        if size == 1:
            size, start = int.from_bytes(view[start : start + 8]), start + 8
        end = max(position + size, start) if size else len(view)
        yield name, view[start:end]
        position = end


def read_item_properties(data: bytes) -> dict[bytes, bytes]:
    """Return the first item property of each type. Encoders list those of the primary item first."""
    payload = memoryview(data)
    for name, header_size in ((b"meta", _FULL_BOX_HEADER_SIZE), (b"iprp", 0), (b"ipco", 0)):
        payload = dict(iterate_boxes(payload)).get(name, memoryview(b""))[header_size:]
    return {name: bytes(value) for name, value in reversed(list(iterate_boxes(payload)))}


def add_metadata_items(data: bytes, exif: bytes | None, xmp: bytes | None) -> bytes:
    """Add EXIF and XMP items to a still image as libavif writes it: `ftyp`, `meta`, then `mdat`."""
    items = [
        (description, payload)
        for description, payload in (
            (b"Exif\0", exif and bytes(4) + exif),  # Preceded by the offset of the TIFF header.
            (b"mime\0application/rdf+xml\0", xmp),
        )
        if payload
    ]
    if not items:
        return data
    boxes = dict(iterate_boxes(data))
    children = {name: bytes(payload) for name, payload in iterate_boxes(boxes[b"meta"][_FULL_BOX_HEADER_SIZE:])}
    locations = list(_LOCATION.iter_unpack(children[b"iloc"][8:]))
    primary_id, end = int.from_bytes(children[b"pitm"][4:]), len(data)
    for description, payload in items:
        item_id = max(location[0] for location in locations) + 1
        locations.append((item_id, 0, 1, end, len(payload)))
        end += len(payload)
        children[b"iinf"] += _pack_box(b"infe", struct.pack(">B3xHH", 2, item_id, 0) + description)
        reference = _pack_box(b"cdsc", struct.pack(">HHH", item_id, 1, primary_id))
        children[b"iref"] = children.get(b"iref", bytes(_FULL_BOX_HEADER_SIZE)) + reference
    item_count = len(locations).to_bytes(2)
    children[b"iinf"] = children[b"iinf"][:4] + item_count + children[b"iinf"][6:]

    def pack_meta(shift: int) -> bytes:
        entries = (_LOCATION.pack(item_id, 0, 1, offset + shift, length) for item_id, _, _, offset, length in locations)
        updated = children | {b"iloc": children[b"iloc"][:6] + item_count + b"".join(entries)}
        return bytes(_FULL_BOX_HEADER_SIZE) + b"".join(_pack_box(*child) for child in updated.items())

    meta = pack_meta(shift=len(pack_meta(0)) - len(boxes[b"meta"]))
    media = b"".join([boxes[b"mdat"], *(payload for _, payload in items)])
    return _pack_box(b"ftyp", bytes(boxes[b"ftyp"])) + _pack_box(b"meta", meta) + _pack_box(b"mdat", media)


def _pack_box(name: bytes, payload: bytes) -> bytes:
    return _HEADER.pack(_HEADER.size + len(payload), name) + payload
