"""The `cba-controller` command."""

import argparse
import asyncio
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import uvloop

import cba_shared
from cba_controller.config.environment import settings_in
from cba_controller.config.errors import ConfigError
from cba_controller.config.loading import Loaded, load_config
from cba_controller.model import ClusterError

DEFAULT_CONFIG = Path("config.yaml")

_SETTINGS = {
    "dry-run-node-load": ("dryRunLoad.node", "LOAD", "take this as every node's own load; implies --dry-run"),
    "dry-run-cluster-load-down": (
        "dryRunLoad.clusterDown",
        "LOAD",
        "the cluster's load for a scale-down; likewise",
    ),
    "dry-run-cluster-load-up": (
        "dryRunLoad.clusterUp",
        "LOAD",
        "the cluster's load for a scale-up; likewise",
    ),
}
_TERMINATOR_SETTINGS = {
    "concurrent.terminations": ("replacement.maxConcurrent", "N", "sets replacement.maxConcurrent"),
    "wait.interval": ("replacement.waitInterval", "DURATION", "sets replacement.waitInterval"),
    "update.interval": ("pollInterval", "DURATION", "sets pollInterval"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cba-controller",
        description="Powers idle Kubernetes nodes off, wakes them when needed, and replaces annotated ones.",
        epilog="Any config key can also be set from the environment, as CBA_MIN_NODES or CBA_DRAIN__TIMEOUT. "
        "Flags work with one dash too.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {cba_shared.version()}")
    parser.add_argument("--config", type=Path, metavar="FILE", help="default: ./config.yaml")
    parser.add_argument(
        "--kubeconfig", type=Path, metavar="FILE", help="default: in-cluster, KUBECONFIG, ~/.kube"
    )
    parser.add_argument(
        "--dry-run", dest="dryRun", nargs="?", const="true", metavar="BOOL", help="change nothing"
    )
    terminator = parser.add_argument_group("node-terminator's flags")
    terminator.add_argument(
        "subcommand", nargs="?", choices=["terminator"], help="its subcommand, which may be left out"
    )
    terminator.add_argument(
        "--kube.config", dest="kube_config", metavar="FILE", help="the same as --kubeconfig"
    )
    for group, settings in ((parser, _SETTINGS), (terminator, _TERMINATOR_SETTINGS)):
        for flag, (key, metavar, text) in settings.items():
            group.add_argument(f"--{flag}", dest=key, metavar=metavar, help=text)
    return parser


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    """Parses the flags, which may have a single dash, as Go's do."""

    def with_two_dashes(word: str) -> str:
        return f"-{word}" if len(word) > 2 and word[0] == "-" and word[1].isalpha() else word

    return _parser().parse_args([with_two_dashes(word) for word in arguments])


def load(arguments: argparse.Namespace) -> Loaded:
    """Loads the config, with the flags on top. The default file may be missing if something else is set."""
    given = {key: value for key, value in vars(arguments).items() if value is not None}
    overrides: dict[str, Any] = {}
    for key in ("dryRun", *(entry[0] for entry in (_SETTINGS | _TERMINATOR_SETTINGS).values())):
        if key in given:
            section, _, name = key.rpartition(".")
            (overrides.setdefault(section, {}) if section else overrides)[name] = given[key]
    terminator_arguments = (
        "subcommand",
        "kube_config",
        *(entry[0] for entry in _TERMINATOR_SETTINGS.values()),
    )
    as_terminator = any(key in given for key in terminator_arguments)
    needs_no_file = as_terminator or any(settings_in(os.environ))
    default = None if needs_no_file and not DEFAULT_CONFIG.exists() else DEFAULT_CONFIG
    return load_config(arguments.config or default, overrides)


async def _run_until_signalled(arguments: argparse.Namespace, kubeconfig: Path | None) -> None:
    # Until logging is set up, a library's warning would be printed as plain text.
    with warnings.catch_warnings(record=True) as early:
        loaded = load(arguments)
    running = asyncio.current_task()
    assert running is not None
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    # Imported late, so that --help and a wrong config are answered at once.
    from cba_controller.app import logs
    from cba_controller.kube.client import connect
    from cba_controller.policy.strategy import load_strategies

    logs.configure_logging(loaded.config.log_level)
    for warning in (*loaded.warnings, *dict.fromkeys(str(each.message) for each in early)):
        logs.log.warning(warning)
    strategies = load_strategies(loaded.config)
    with suppress(asyncio.CancelledError):
        # A child process reads the kubeconfig, and meanwhile the rest of the code loads.
        loading = asyncio.create_task(asyncio.to_thread(import_module, "cba_controller.app.service"))
        async with connect(kubeconfig) as api:
            await loading
            from cba_controller.app import service
            from cba_controller.app.config_watch import ConfigFile

            path = arguments.config or DEFAULT_CONFIG
            file = ConfigFile(path, partial(load, arguments)) if path.is_file() else None
            await service.run(loaded.config, strategies, api, file)
    logs.log.info("stopped")


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    arguments = parse_arguments(sys.argv[1:])
    kubeconfig = arguments.kubeconfig or (Path(arguments.kube_config) if arguments.kube_config else None)
    try:
        uvloop.run(_run_until_signalled(arguments, kubeconfig))
    except ConfigError as error:
        print(f"cba-controller: the configuration is wrong:\n{error}", file=sys.stderr)
        sys.exit(2)
    except (ClusterError, OSError) as error:
        sys.exit(f"cba-controller: {error}")
