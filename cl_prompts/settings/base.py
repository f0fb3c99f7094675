"""The base of the settings groups. Keys are flat for users.

Stored runs lack the settings that were added since. So a new default must keep the earlier
behaviour, or `storage.migrations` must supply the earlier value.
"""

from pydantic import BaseModel, ConfigDict


class SettingsGroup(BaseModel):
    """Immutable, validated settings that reject unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
