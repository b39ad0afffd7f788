"""A Docker daemon in the guest, with one image. Mark a test that uses it `needs("docker")`."""

import contextlib
import json
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path

from .containers import BINDS, PATH, Json, make_rootfs
from .needs import prepared
from .process import Result, Word, run, start

DAEMON_FILE = Path("/etc/docker/daemon.json")
IMAGE = "test"


class Docker:
    """The client of the daemon whose state is in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.address = f"unix://{directory}/socket"
        self.unpacked = prepared("docker") / "root"

    def command(self, *words: Word) -> list[Word]:
        return [self.unpacked / "usr/bin/docker", "--host", self.address, *words]

    def __call__(self, *words: Word, check: bool = True) -> Result:
        return run(*self.command(*words), check=check)

    def run(self, options: Iterable[Word], *command: Word) -> list[Word]:
        """A command line, for uid 1000 on the host's network."""
        words: list[Word] = ["run", "--network=host", "--user=1000:1000", f"--env=PATH={PATH}"]
        words += [f"--volume={source}:{destination}:ro" for source, destination in BINDS.items()]
        return self.command(*words, *options, IMAGE, *command)


@contextlib.contextmanager
def daemon(directory: Path, settings: Json) -> Iterator[Docker]:
    """Runs the daemon with `settings` as its daemon.json."""
    docker = Docker(directory)
    DAEMON_FILE.parent.mkdir(exist_ok=True)
    DAEMON_FILE.write_text(json.dumps(settings))
    programs = f"{docker.unpacked}/usr/sbin:{docker.unpacked}/usr/bin"
    environment = {
        "PATH": f"{programs}:/usr/local/bin:/usr/sbin:/usr/bin",
        "LD_LIBRARY_PATH": f"{docker.unpacked}/lib/x86_64-linux-gnu",
        # This keeps Docker from AppArmor, whose tools other tests may or may not have set up.
        "container": "test",
    }
    options = [f"--host={docker.address}", f"--pidfile={directory}/pid", "--storage-driver=vfs"]
    options += [f"--data-root={directory}/data", f"--exec-root={directory}/run"]
    options += ["--bridge=none", "--iptables=false", "--ip-forward=false"]
    process = start("dockerd", *options, env=environment)
    try:
        run("tar", "-C", make_rootfs(directory / "image"), "-cf", directory / "image.tar", ".")
        process.wait_for_output("API listen on")
        docker("import", directory / "image.tar", IMAGE)
        yield docker
    finally:
        process.signal(signal.SIGTERM)
        process.wait(check=False)
        DAEMON_FILE.unlink()
        # The daemon leaves its mount of the host's network namespace behind.
        run("umount", directory / "run/netns/default", check=False)
