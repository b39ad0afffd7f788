"""The scripts explain themselves, and refuse what they do not understand."""

import pytest

from harness import ROOT, run


@pytest.mark.parametrize("script", ["guest", "test"])
def test_script_has_help_with_an_example(script):
    assert "Example" in run(ROOT / "scripts" / script, "--help").stdout


@pytest.mark.parametrize("script", ["guest", "test"])
def test_script_refuses_an_unknown_option(script):
    result = run(ROOT / "scripts" / script, "--frobnicate", check=False)
    assert result.status == 1
    assert "--frobnicate" in result.stderr
