"""Image sequences: numbered files that a pattern such as `frame_%05d.png` names."""

import re
from dataclasses import dataclass
from pathlib import Path

from sdk.errors import InputError, NotFoundError
from sdk.video.containers import SEQUENCE_PATTERN


@dataclass(frozen=True)
class ImageSequence:
    """The files that match `pattern`."""

    pattern: Path

    def get_path(self, number: int) -> Path:
        """Return the path of frame `number`."""
        return self.pattern.with_name(self.pattern.name % number)

    def find_numbers(self) -> list[int]:
        """Return the frame numbers of the existing files, in ascending order."""
        parts = SEQUENCE_PATTERN.fullmatch(self.pattern.name)
        assert parts
        name_pattern = re.compile(rf"{re.escape(parts[1])}(\d+){re.escape(parts[3])}")
        matches = (name_pattern.fullmatch(path.name) for path in self.pattern.parent.glob("*"))
        return sorted(int(match[1]) for match in matches if match and self.pattern.name % int(match[1]) == match[0])

    def find_range(self) -> range:
        """Return the frame numbers of an input. A gap is an error, as FFmpeg would end the video there."""
        numbers = self.find_numbers()
        if not numbers:
            raise NotFoundError(f"No file matches the pattern {self.pattern}. Check the path and the digit count.")
        expected = range(numbers[0], numbers[-1] + 1)
        if len(numbers) < len(expected):
            missing = next(number for number, actual in zip(expected, numbers, strict=False) if number != actual)
            raise InputError(
                f"{self.pattern} lacks {len(expected) - len(numbers)} of the frames {expected[0]} to {expected[-1]}, "
                f"first {self.get_path(missing).name}. Restore the missing files, or renumber the sequence."
            )
        return expected
