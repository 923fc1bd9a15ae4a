"""A user's own network, registered in the entry point group `sr_sdk.networks`."""

from importlib.metadata import entry_points
from typing import Literal

from pydantic import Field, JsonValue
from torch import nn

from sdk.errors import ModelError, OptionError
from sdk.utils.schema import StrictModel

ENTRY_POINT_GROUP = "sr_sdk.networks"


class PluginSpec(StrictModel):
    """A weights file stores the entry point's name only, so it can select installed plug-ins and no other code."""

    kind: Literal["plugin"]
    name: str
    arguments: dict[str, JsonValue] = Field(default={})
    """Keyword arguments of the factory, after `scale`."""

    def build(self, scale: int) -> nn.Module:
        factories = entry_points(group=ENTRY_POINT_GROUP)
        if self.name not in factories.names:
            raise ModelError(
                f"The network {self.name!r} is not in the entry point group {ENTRY_POINT_GROUP} (installed: "
                f"{', '.join(sorted(factories.names)) or 'none'}). Install the package that provides it."
            )
        try:
            return factories[self.name].load()(scale, **self.arguments)
        except (TypeError, ValueError) as error:
            raise OptionError(f"The network {self.name!r} rejected arguments={self.arguments}: {error}") from error
