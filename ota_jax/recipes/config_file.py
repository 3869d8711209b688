"""Read the `config.json` of a run."""

import json
from typing import Any

from etils import epath

from ota_jax.core.migrations import migrate_settings
from ota_jax.errors import InputError, require
from ota_jax.runtime import storage


def read_config(path: epath.Path) -> dict[str, Any]:
    """Return the content of a run's `config.json`, with its settings in today's format."""
    config = parse_json(storage.read_bytes(path), path)
    require(
        isinstance(config, dict)
        and isinstance(config.get("settings"), dict)
        and "classes" in config,
        f"{path} is not the configuration of a run.",
    )
    return config | {"settings": migrate_settings(config["settings"], config.get("format"), path)}


def parse_json(data: bytes, location: object) -> Any:
    """Parse JSON text, naming `location` in the error."""
    try:
        return json.loads(data)
    except ValueError as error:
        raise InputError(f"{location} is not valid JSON: {error}.") from None
