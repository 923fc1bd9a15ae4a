"""Image file directories (IFDs), the structure of TIFF and EXIF.

Values stay as bytes in the file's byte order. Pillow's writer would replace non-ASCII text and change field types.
"""

import struct
from collections.abc import Buffer, Mapping
from dataclasses import dataclass

from PIL import ExifTags, TiffTags

SUB_IFD_TAGS = (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo, ExifTags.IFD.Interop)

_TYPE_SIZES = {
    **dict.fromkeys([1, 2, 6, 7, 129], 1),
    **dict.fromkeys([3, 8], 2),
    **dict.fromkeys([4, 9, 11, 13], 4),
    **dict.fromkeys([5, 10, 12, 16, 17, 18], 8),
}
"""Bytes per value for each field type of TIFF 6, BigTIFF and EXIF 3."""
_INTEGER_FORMATS = {1: "B", 3: "H", 4: "I", 13: "I", 16: "Q", 18: "Q"}
_MAX_NESTING_DEPTH = 2


@dataclass(frozen=True)
class Field:
    """The value of one tag."""

    type: int
    count: int
    data: bytes


type FieldTree = dict[int, Field | FieldTree]
"""The fields of an IFD by tag, with each pointer to an EXIF, GPS or interoperability IFD replaced by its fields."""


@dataclass(frozen=True)
class Ifd:
    """One directory and its position in the file."""

    fields: dict[int, Field]
    entry_offsets: dict[int, int]
    link_offset: int
    """The position of the pointer to the next IFD."""
    next_offset: int


@dataclass(frozen=True)
class TiffLayout:
    """The byte order and offset width of a TIFF structure. Its methods raise `struct.error` for corrupt data."""

    byte_order: str
    is_bigtiff: bool = False

    @classmethod
    def from_header(cls, data: Buffer) -> "TiffLayout":
        """Parse the signature at the start of `data`."""
        signature = bytes(memoryview(data)[:4])
        if signature not in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
            raise struct.error(f"the TIFF signature is {signature!r}")
        return cls("<" if signature.startswith(b"II") else ">", b"+" in signature)

    @property
    def pointer(self) -> struct.Struct:
        """The format of an offset. The pointer to the first IFD is at position `pointer.size`."""
        return struct.Struct(self.byte_order + ("Q" if self.is_bigtiff else "I"))

    @property
    def entry(self) -> struct.Struct:
        """The format of an entry: tag, type, count, and the value or its offset."""
        return struct.Struct(self.byte_order + ("HHQ8s" if self.is_bigtiff else "HHI4s"))

    @property
    def _entry_count(self) -> struct.Struct:
        return struct.Struct(self.byte_order + ("Q" if self.is_bigtiff else "H"))

    def read_first_offset(self, data: Buffer) -> int:
        """Return the offset of the first IFD."""
        return self.pointer.unpack_from(data, self.pointer.size)[0]

    def read_ifd(self, data: bytes, offset: int) -> Ifd:
        """Parse the IFD at `offset`. Entries of unknown type or with values outside `data` are skipped."""
        start = offset + self._entry_count.size
        link_offset = start + self._entry_count.unpack_from(data, offset)[0] * self.entry.size
        fields, entry_offsets, total_size = {}, {}, 0
        for entry_offset in range(start, link_offset, self.entry.size):
            tag, field_type, count, value = self.entry.unpack_from(data, entry_offset)
            size = count * _TYPE_SIZES.get(field_type, 0)
            value_offset = self.pointer.unpack(value)[0] if size > len(value) else 0
            # The total bounds the memory that overlapping values take.
            if field_type in _TYPE_SIZES and max(value_offset, total_size) + size <= len(data):
                total_size += size
                content = data[value_offset : value_offset + size] if size > len(value) else value[:size]
                fields[tag], entry_offsets[tag] = Field(field_type, count, content), entry_offset
        has_link = link_offset + self.pointer.size <= len(data)
        return Ifd(
            fields, entry_offsets, link_offset, self.pointer.unpack_from(data, link_offset)[0] if has_link else 0
        )

    def read_sub_ifd(self, data: bytes, parent: Ifd, tag: int) -> Ifd | None:
        """Return the IFD that `tag` of `parent` points to, or `None` if it is absent or corrupt."""
        offsets = self.unpack_integers(parent.fields.get(tag))
        try:
            return self.read_ifd(data, offsets[0]) if offsets and offsets[0] else None
        except (struct.error, OverflowError):
            return None

    def read_tree(self, data: bytes, ifd: Ifd, depth: int = _MAX_NESTING_DEPTH) -> FieldTree:
        """Return the fields of `ifd` and of its sub-IFDs."""
        tree: FieldTree = {tag: field for tag, field in ifd.fields.items() if tag not in SUB_IFD_TAGS}
        for tag in SUB_IFD_TAGS if depth else ():
            if child := self.read_sub_ifd(data, ifd, tag):
                tree[tag] = self.read_tree(data, child, depth - 1)
        return tree

    def unpack_integers(self, field: Field | None) -> tuple[int, ...]:
        """Return the values of an unsigned integer field, and nothing for any other field."""
        if field is None or field.type not in _INTEGER_FORMATS:
            return ()
        return struct.unpack(f"{self.byte_order}{field.count}{_INTEGER_FORMATS[field.type]}", field.data)

    def pack_tree(self, tree: Mapping[int, Field | FieldTree], offset: int, next_offset: int = 0) -> bytes:
        """Serialize `tree` as an IFD followed by its values, to be stored at the even position `offset`."""
        values_offset = offset + self._entry_count.size + len(tree) * self.entry.size + self.pointer.size
        table, values = [self._entry_count.pack(len(tree))], bytearray()
        for tag, field in sorted(tree.items()):
            position = values_offset + len(values)
            if isinstance(field, dict):
                pointer_type = TiffTags.LONG8 if self.is_bigtiff else TiffTags.LONG
                table.append(self.entry.pack(tag, pointer_type, 1, self.pointer.pack(position)))
                values += self.pack_tree(field, position)
            elif len(field.data) > self.pointer.size:
                table.append(self.entry.pack(tag, field.type, field.count, self.pointer.pack(position)))
                values += field.data + bytes(len(field.data) % 2)
            else:
                table.append(self.entry.pack(tag, field.type, field.count, field.data))
        return b"".join([*table, self.pointer.pack(next_offset), values])
