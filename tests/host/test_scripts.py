"""The scripts that developers run, and the guest that they boot."""

import os
import shutil

import pytest

from harness import ROOT, run


@pytest.mark.parametrize("script", ["demo", "guest", "test"])
def test_script_has_help_with_an_example(script):
    assert "Example" in run(ROOT / "scripts" / script, "--help").stdout


@pytest.mark.parametrize("script", ["demo", "guest", "test"])
def test_script_refuses_an_unknown_option(script):
    result = run(ROOT / "scripts" / script, "--frobnicate", check=False)
    assert result.status == 1
    assert "--frobnicate" in result.stderr


def with_crashing_qemu(directory, crashes):
    """An environment whose QEMU crashes that many times, and then works. Each start is a line of `starts`."""
    qemu = directory / "qemu-system-x86_64"
    qemu.write_text(f"""#!/bin/sh
        echo >>{directory}/starts
        [ "$(wc -l <{directory}/starts)" -gt {crashes} ] || kill -SEGV $$
        exec {shutil.which(qemu.name)} "$@"
    """)
    qemu.chmod(0o755)
    return {"PATH": f"{directory}:{os.environ['PATH']}", "GUEST_ACCEL": "tcg"}


def test_guest_boots_again_after_a_crash_only_until_the_command_has_begun(tmp_path):
    command = [ROOT / "scripts/guest", "--", "sh", "-c", "echo ran; sleep 1; echo c >/proc/sysrq-trigger"]
    result = run(*command, env=with_crashing_qemu(tmp_path, 1), check=False, timeout=230)
    assert (result.status, result.stdout) == (125, "ran\n")
    assert (tmp_path / "starts").read_text() == "\n" * 2


def test_guest_gives_up_after_three_boots(tmp_path):
    result = run(ROOT / "scripts/guest", "--", "true", env=with_crashing_qemu(tmp_path, 9), check=False)
    assert result.status == 125
    assert (tmp_path / "starts").read_text() == "\n" * 3


def test_guest_passes_on_output_status_and_files(tmp_path):
    script = 'echo "$1"; echo err >&2; echo kept >/run/share/file; sleep 1000 & exit 3'
    command = [ROOT / "scripts/guest", "--share", tmp_path, "--", "sh", "-c", script, "sh", "it's $HOME"]
    result = run(*command, check=False, timeout=230)
    assert (result.status, result.stdout) == (3, "it's $HOME\n")
    assert result.stderr.endswith("err\n")
    assert (tmp_path / "file").read_text() == "kept\n"
