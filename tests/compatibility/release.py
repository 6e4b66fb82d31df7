"""A release, unpacked from the git history and run with this interpreter and its libraries."""

import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

RELEASES = ("cc0c058", "4f1490c")
"""Those whose stored objects must be taken over, oldest first."""
COMMIT = RELEASES[-1]
REPOSITORY = Path(__file__).parents[2]
SAMPLES = Path(__file__).with_name("samples")


class ReleaseMissing(Exception):
    """The release cannot be unpacked here. The message names what is missing."""


def _git(*args):
    return subprocess.run(["git", "-C", REPOSITORY, *args], capture_output=True, check=False)


class Release:
    """Unpacks the release into `directory`, and makes a launcher there for each of its commands."""

    def __init__(self, directory, commit=COMMIT):
        if shutil.which("git") is None:
            raise ReleaseMissing("not installed: git")
        archive = _git("archive", commit)
        if archive.returncode:
            cause = archive.stderr.decode().strip()
            raise ReleaseMissing(f"commit {commit} is missing, as in a shallow clone ({cause})")
        subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
        self.directory = directory
        project = tomllib.loads((directory / "pyproject.toml").read_text())
        packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
        self.python_path = ":".join(str((directory / package).parent) for package in packages)
        for name, entry_point in project["project"]["scripts"].items():
            self._write_launcher(name, *entry_point.split(":"))

    def command(self, name):
        """The path that runs the release's `cba`, `cba-controller` or another of its commands."""
        return str(self.directory / name)

    def _write_launcher(self, name, module, function):
        # The checkout is installed under the same package names, and must not be run by mistake.
        code = (
            f"import sys, {module} as main; assert main.__file__.startswith({str(self.directory)!r}); "
            f"sys.exit(main.{function}())"
        )
        command = shlex.join(["env", f"PYTHONPATH={self.python_path}", sys.executable, "-c", code])
        launcher = Path(self.command(name))
        launcher.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        launcher.chmod(0o755)
