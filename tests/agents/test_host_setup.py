import configparser
import shutil
import subprocess

import pytest

from cba_poweroff_agent.app import Settings
from cba_shared.host_setup import HOST_FILES, POWER_SCRIPT, script
from tests.agents.rig import SH, write
from tests.support.programs import needs

UNITS = "etc/systemd/system"
RESUME_SCRIPT = HOST_FILES / "cba-resume.sh"
SERVICES = ("cba-power@.service", "cba-resume.service")
GETENT = """
while IFS=: read -r name _ number; do
    case $2 in "$name" | "$number") echo "$name:x:$number" && exit 0 ;; esac
done <"$HOST/group"
exit 2
"""


@pytest.fixture
def target(host):
    """The scratch root. PATH holds stand-ins and file tools only."""
    write(host.root / "group", "")
    host.program("getent", GETENT)
    host.program("groupadd", 'echo "$3:x:$2" >>"$HOST/group"')
    host.program("groupdel", ': >"$HOST/group"')
    host.program("systemctl", "cat >/dev/null")  # Would swallow the rest of a script read from a pipe.
    for tool in ("cat", "cut", "grep", "mkdir", "mv", "rm", "rmdir"):
        (host.bin / tool).symlink_to(shutil.which(tool))
    host.env["DESTDIR"] = str(host.root / "scratch root")
    return host.root / "scratch root"


def pipe(host, text):
    return subprocess.run([SH], input=text, env=host.env, capture_output=True, text=True, umask=0)


def files(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


def test_set_up_and_undo_can_each_run_twice(host, target):
    for _ in range(2):
        done = pipe(host, script())
        assert (done.returncode, done.stderr) == (0, "")
        assert files(target) == {
            "etc/cba/cba-power.sh": POWER_SCRIPT.read_text(),
            "etc/cba/cba-resume.sh": RESUME_SCRIPT.read_text(),
            f"{UNITS}/cba-power.socket": (HOST_FILES / "cba-power.socket").read_text(),
            **{f"{UNITS}/{service}": (HOST_FILES / service).read_text() for service in SERVICES},
        }
    assert not any(path.stat().st_mode & 0o022 for path in target.rglob("*"))
    steps = ("daemon-reload", "enable cba-power.socket cba-resume.service", "restart cba-power.socket")
    assert host.calls("systemctl") == [f"systemctl {step}" for step in steps] * 2

    for _ in range(2):
        done = pipe(host, script(undo=True))
        assert (done.returncode, done.stderr, files(target)) == (0, "", {})
    assert host.calls("group", "systemctl disable") == [
        "groupadd --gid 1050 cba-power",
        "systemctl disable --now cba-power.socket",
        "systemctl disable --now cba-resume.service",
        "groupdel cba-power",
    ]


def test_someone_elses_group_is_named_and_kept(host, target):
    write(host.root / "group", "builders:x:1050\n")
    assert "as builders" in pipe(host, script()).stderr
    assert pipe(host, script(undo=True)).returncode == 0
    assert host.calls("group") == []


def test_it_warns_of_no_ethtool_and_of_the_originals_socket(host, target):
    (host.bin / "ethtool").unlink()
    write(target / UNITS / "old.socket", "[Socket]\nListenStream=/run/cba-shutdown.sock\n")
    done = pipe(host, script())
    assert done.returncode == 0
    assert "ethtool is not installed" in done.stderr
    assert "systemctl disable --now old.socket" in done.stderr
    assert host.calls("systemctl disable") == []


def test_a_step_that_fails_is_not_reported_as_ready(host, target):
    host.program("systemctl", '[ "$1" != restart ]')
    done = pipe(host, script())
    assert (done.returncode, done.stdout) == (1, "")


def test_a_host_without_systemd_is_left_alone(host, target):
    (host.bin / "systemctl").unlink()
    done = pipe(host, script())
    assert (done.returncode, target.exists()) == (1, False)
    assert "needs systemd" in done.stderr


def test_a_script_that_arrives_in_part_does_nothing(host, target):
    text = script()
    for length in (*range(0, len(text) - 2, 500), len(text) - 2):
        pipe(host, text[:length])
    assert (target.exists(), host.calls("")) == (False, [])


def test_the_units_lead_from_the_agents_socket_to_the_installed_script(host, target):
    pipe(host, script())
    units = configparser.ConfigParser()
    units.read((target / UNITS).glob("cba-power*"))
    listener = [units["Socket"][key] for key in ("ListenStream", "SocketMode", "SocketGroup", "Accept")]
    assert listener == [str(Settings(no_auth=True).socket_path), "0660", "1050", "yes"]
    assert (target / units["Service"]["ExecStart"].removeprefix("/bin/sh /")).is_file()


@needs("systemd-analyze")
def test_systemd_has_nothing_to_say_about_the_units():
    units = [HOST_FILES / unit for unit in ("cba-power.socket", *SERVICES)]
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (done.returncode, "cba-" in done.stderr) == (0, False), done.stderr


@needs("systemd-analyze")
@pytest.mark.parametrize("service", SERVICES)
def test_systemd_rates_the_exposure_of_each_service_at_5_or_less(service):
    rate = ["systemd-analyze", "security", "--offline=true", "--threshold=50"]
    done = subprocess.run([*rate, HOST_FILES / service], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@needs("shellcheck")
@pytest.mark.parametrize(
    "text",
    [POWER_SCRIPT.read_text(), RESUME_SCRIPT.read_text(), script(), script(undo=True)],
    ids=["power", "resume", "set-up", "undo"],
)
def test_shellcheck_has_nothing_to_say(text):
    done = subprocess.run(["shellcheck", "-"], input=text, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
