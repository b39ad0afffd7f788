"""The scripts that developers run, and the guest that they boot."""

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


def test_guest_passes_on_output_status_and_files(tmp_path):
    script = 'echo "$1"; echo err >&2; echo kept >/run/share/file; sleep 1000 & exit 3'
    command = [ROOT / "scripts/guest", "--share", tmp_path, "--", "sh", "-c", script, "sh", "it's $HOME"]
    result = run(*command, check=False, timeout=230)
    assert (result.status, result.stdout) == (3, "it's $HOME\n")
    assert result.stderr.endswith("err\n")
    assert (tmp_path / "file").read_text() == "kept\n"
