"""Bring the flat settings of an earlier file format up to date.

To rename or reinterpret a stored setting, add a function to `MIGRATIONS`. That raises `FORMAT`.
"""

from collections.abc import Callable
from typing import Any

from ota_jax.core.serialization import Settings
from ota_jax.errors import require


def _migrate_format_1(settings: Settings) -> Settings:
    renamed = {"optimizer.backbone_rate": "optimizer.backbone_rate_multiplier"}
    settings = {renamed.get(name, name): value for name, value in settings.items()}
    if "auto-assign" in settings.get("detector.collaborators", ()):
        settings["detector.learn_collaborator_priors"] = False
    return settings


MIGRATIONS: list[Callable[[Settings], Settings]] = [_migrate_format_1]
"""Item i converts format i + 1 to the next."""
FORMAT = len(MIGRATIONS) + 1
"""The format version of run directories and weights files."""


def migrate_settings(settings: Settings, version: Any, path: object) -> Settings:
    """Return the settings that the file `path` stores in format `version`, in today's format."""
    require(isinstance(version, int) and version > 0, f"{path} has no valid format version.")
    require(
        version <= FORMAT, f"{path} has format {version}, and needs a newer release of ota_jax."
    )
    for migrate in MIGRATIONS[version - 1 :]:
        settings = migrate(settings)
    return settings
