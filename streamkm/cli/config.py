"""`--config`: options from a TOML file, which cyclopts applies to each option that has no flag."""

import csv
import io
import tomllib
from pathlib import Path
from typing import Any

from cyclopts import App, ArgumentCollection
from cyclopts.config import Toml

from streamkm.errors import UsageError


class _TomlConfig(Toml):
    """Accepts hyphens or underscores in keys, and an array or a table for a comma-separated value."""

    def _load_config(self, path: Path) -> dict[str, Any]:
        options = tomllib.loads(path.read_text("utf-8-sig"))  # Windows editors write a byte order mark
        return {
            "clusters" if key == "k" else key.replace("_", "-"): _flatten_value(value) for key, value in options.items()
        }


def _flatten_value(value: Any) -> Any:
    """Return a list or a dict as the comma-separated text of its flag, and any other `value` unchanged."""
    if not isinstance(value, list | dict):
        return value
    items = [f"{name}:{item}" for name, item in value.items()] if isinstance(value, dict) else value
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="").writerow(items)
    return buffer.getvalue()


def apply_config_file(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Fill in `arguments` from the --config file. Options that belong only to other commands are ignored."""
    paths = [token.value for argument in arguments if argument.name == "--config" for token in argument.tokens]
    if not paths:
        return
    toml_config = _TomlConfig(paths[0], must_exist=True, allow_unknown=True, use_commands_as_keys=False)
    option_names = _get_option_names(app.app_stack.current_frame[0])
    for key in toml_config.config:
        if key not in option_names:
            raise UsageError(f"--config {paths[0]}: there is no option {key!r}")
    toml_config(app, commands, arguments)


def _get_option_names(root: App) -> set[str]:
    commands = [root[name] for name in root if not name.startswith("-")]
    arguments = [argument for command in commands for argument in command.assemble_argument_collection()]
    return {name.lstrip("-").lower() for argument in arguments for name in argument.names}
