"""A parser for FFmpeg's filter graph syntax. PyAV does not expose `avfilter_graph_parse`."""

import re
from dataclasses import dataclass

from sdk.errors import OptionError

_LABELS = r"(?:\s*\[[^\[\]]+\])*"
_FILTER_PATTERN = re.compile(
    rf"""(?P<inputs>{_LABELS}) \s* (?P<name>\w+) (?:@\w+)?
    (?: = (?P<arguments> (?: \\. | '[^']*' | [^\\'\[\],;] )* ) )?
    (?P<outputs>{_LABELS}) \s* (?P<separator> [,;] | \Z )""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE_PATTERN = re.compile(r"\\(.)|'([^']*)'", re.DOTALL)


@dataclass(frozen=True)
class FilterSpec:
    """One filter of a graph description."""

    name: str
    arguments: str | None
    input_labels: list[str]
    output_labels: list[str]
    is_chained: bool
    """Whether a comma links this filter to the next one."""


def parse_filter_graph(description: str) -> list[FilterSpec]:
    """Split `description` into filters, and remove the graph's level of escaping from their arguments."""
    specs, position, text = list[FilterSpec](), 0, description.strip().removesuffix(";")
    while position < len(text) or not specs or specs[-1].is_chained:
        if not (match := _FILTER_PATTERN.match(text, position)):
            raise OptionError(
                f"filters (--vf) has a syntax error at {text[position:]!r} in {description!r}. "
                "Expected an FFmpeg filter graph such as 'crop=640:360,atadenoise'."
            )
        arguments = _ESCAPE_PATTERN.sub(lambda escape: escape[1] or escape[2], (match["arguments"] or "").strip())
        inputs, outputs = (re.findall(r"\[([^\]]+)\]", match[side]) for side in ("inputs", "outputs"))
        specs.append(FilterSpec(match["name"], arguments or None, inputs, outputs, match["separator"] == ","))
        position = match.end()
    return specs
