"""What every command has in common, and what is packaged with them."""

import json
import re
import tarfile

import pytest

from harness import prepared, run


def subcommands(*words):
    listed = re.search(r"^Commands:\n((?: .*\n)+)", run("rdmaproxy", *words, "-h").stdout, re.MULTILINE)
    names = re.findall(r"^  (\S+)", listed[1], re.MULTILINE) if listed else []
    return [name for name in names if name != "help"]


def test_every_command_has_an_example():
    commands = [[name] for name in subcommands()]
    commands += [[*parent, name] for parent in commands for name in subcommands(*parent)]
    assert ["exec"] in commands and ["grant", "create"] in commands
    lacking = [words for words in commands if "Example" not in run("rdmaproxy", "help", *words).stdout]
    assert lacking == []


def test_doctor_gives_a_fix_with_each_problem(tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text("isolaton = 'strict'\n")
    result = run("rdmaproxy", "doctor", "--json", "--policy", policy, check=False)
    findings = json.loads(result.stdout)["findings"]
    assert result.status == 1
    assert findings[0]["check"] == "policy" and "isolaton" in findings[0]["found"]
    assert all(bool(finding["fix"]) == (finding["level"] != "ok") for finding in findings)


@pytest.mark.needs("packages")
def test_the_tarball_has_all_that_an_operator_needs():
    run("sha256sum", "--check", "SHA256SUMS", cwd=prepared("packages"))
    (tarball,) = prepared("packages").glob("*.tar.gz")
    with tarfile.open(tarball) as archive:
        assert set(archive.getnames()) >= {
            "usr/bin/rdmaproxy",
            "usr/bin/rdmaproxy-runtime",
            "usr/lib/modules-load.d/rdmaproxy.conf",
            "usr/lib/systemd/system/rdmaproxy-grant@.service",
            "usr/share/bash-completion/completions/rdmaproxy.bash",
            "usr/share/man/man1/rdmaproxy-exec.1.gz",
            "usr/share/rdmaproxy/policy.toml",
            "usr/share/rdmaproxy/seccomp.json",
            "usr/share/rdmaproxy/seccomp-without-mseal.json",
        }
