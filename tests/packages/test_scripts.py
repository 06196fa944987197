"""The deb's scripts, on a folder of the test's own. in_debian.py runs them for real."""

import subprocess
from pathlib import Path

import pytest

PACKAGING = Path(__file__).parents[2] / "packaging"


@pytest.mark.parametrize(("script", "action"), [("postinst", "configure"), ("prerm", "remove")])
def test_a_hook_that_writes_bytecode_meanwhile_fails_no_script(tmp_path, script, action):
    venv = tmp_path / "venv"
    python = tmp_path / "python3"
    python.write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/calls\n')
    python.chmod(0o755)
    (venv / "bin").mkdir(parents=True)
    (venv / "bin/python").symlink_to(python)
    stand_ins = f"""
        venv={venv} python={venv}/bin/python prefix={tmp_path}/opt
        find_python() {{ echo {python}; }}
        systemctl() {{ :; }}
        find() {{ echo "Directory not empty" >&2; return 1; }}
    """
    functions = (PACKAGING / "functions.sh").read_text() + stand_ins
    text = (PACKAGING / "debian" / script).read_text().replace("@FUNCTIONS@", functions)
    done = subprocess.run(["sh", "-c", text, script, action], capture_output=True, text=True)
    assert done.returncode == 0 and "not empty" in done.stderr, done.stderr
    assert f"maintainer {action} {tmp_path}/opt" in (tmp_path / "calls").read_text()
