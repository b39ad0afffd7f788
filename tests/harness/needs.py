"""Finds what scripts/test prepared from tests/needs."""

import os
from pathlib import Path
from typing import NoReturn

import pytest

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))


def unavailable(reason: str) -> NoReturn:
    """Skips a test that this machine cannot run. In CI, everything must run."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI may not skip this test: {reason}")
    pytest.skip(f"NOT TESTED: {reason}")


def conda_env(name: str) -> Path:
    """The prefix of the environment that tests/needs/NAME.conda describes."""
    prefix = TARGET / "conda" / name
    if not prefix.is_dir():
        unavailable(f"tests/needs/{name}.conda needs micromamba on PATH")
    return prefix.resolve()


def prepared(name: str) -> Path:
    """The directory that tests/needs/NAME.sh filled."""
    directory = TARGET / "needs" / name
    assert directory.is_dir(), f"mark this test with @pytest.mark.needs({name!r})"
    return directory


def shared_dir(relative: str) -> Path:
    """Test data that is kept beside the checkout, in ../shared."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        unavailable(f"there is no ../shared/{relative}")
    return path
