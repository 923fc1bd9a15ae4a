"""The base of every record that is read from a file."""

from pydantic import BaseModel, ConfigDict


class StrictModel(BaseModel):
    """Typed, immutable, and rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
