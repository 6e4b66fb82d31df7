"""Loads the config file that a command was given."""

from pathlib import Path

from cba_controller.cli.render import output
from cba_controller.config.chart_values import load_config_or_values
from cba_controller.config.loading import load_config
from cba_controller.config.schema import Config


def load(path: Path | None) -> Config:
    """Returns the config, and prints its warnings. With no path, only the environment changes defaults."""
    loaded = load_config_or_values(path) if path else load_config(None)
    for warning in loaded.warnings:
        output.warn(warning)
    return loaded.config
