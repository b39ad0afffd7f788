"""Runs a Kubernetes control plane on loopback: etcd, an API server, a scheduler and controllers.

Every feature gate has its default. `python -m harness.control_plane DIR QEMU...` starts one for
scripts/guest, and then becomes QEMU, with a network on which the guest reaches only the API server.
"""

import contextlib
import json
import os
import random
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from .api_server import ApiError, ApiServer
from .needs import conda_env
from .process import Word, run, wait_until

# The API server's address for pods and for the guest, which is that of the Service `kubernetes`.
SERVICE_ADDRESS = "10.96.0.1"
# The guest's address on that network: see scripts/lib/guest-init.sh.
GUEST_ADDRESS = "10.96.0.15"
# The port of the proxy through which the API server calls webhooks: see `harness.service_proxy`.
PROXY_PORT = 3128
# Without the node lifecycle controller, a slow guest is never taken for dead.
CONTROLLERS = (
    "daemonset,deployment,replicaset,endpointslice,garbagecollector,serviceaccount,"
    "root-ca-cert-publisher,resource-claim-controller"
)


class ControlPlane:
    """A control plane with its files in `directory`. Its daemons end with this process, or by `stop`."""

    def __init__(self, directory: Path):
        self.directory = directory
        self.programs = conda_env("cluster") / "bin"
        # With an address of its own it can have fixed ports, beside other control planes.
        self.address = "127." + ".".join(str(random.SystemRandom().randint(1, 254)) for _ in range(3))
        self.daemons: list[subprocess.Popen[bytes]] = []
        self.tokens = {"admin": secrets.token_hex(), "kubelet": secrets.token_hex()}
        directory.mkdir()
        self.make_certificates()
        self.api = ApiServer(self.write_kubeconfig("admin", self.tokens["admin"]))

    def make_certificates(self) -> None:
        def make(name: str, *options: str) -> None:
            key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key"]
            subject = ["-subj", f"/CN={name}", "-out", f"{name}.crt"]
            run("openssl", "req", "-x509", *key, *subject, *options, cwd=self.directory)

        make("ca")
        make(
            "server",
            *("-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"),
            *("-addext", f"subjectAltName=IP:{self.address},IP:{SERVICE_ADDRESS}"),
        )

    def write_kubeconfig(self, name: str, token: str, server: str | None = None) -> Path:
        """Writes the file `name`, with which a client has the rights of `token`."""
        cluster = {"server": f"https://{server or self.address + ':6443'}", "certificate-authority": "ca.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self.directory / name
        path.write_text(json.dumps(config))
        path.chmod(0o600)
        return path

    def start_daemon(self, program: str, *options: Word) -> None:
        command = ["setpriv", "--pdeathsig", "KILL", self.programs / program, *options]
        # Go uses no proxy for loopback, so only the calls of webhooks go through this one.
        env = {
            "PATH": os.environ["PATH"],
            "HTTPS_PROXY": f"http://{self.address}:{PROXY_PORT}",
            "GOGC": "400",
        }
        with open(self.directory / f"{program}.log", "w") as log:
            words = list(map(str, command))
            self.daemons.append(subprocess.Popen(words, stdout=log, stderr=log, env=env, cwd=self.directory))

    def is_ready(self, path: str) -> bool:
        """Returns whether the API server has `path`. Fails if a daemon has ended."""
        if any(daemon.poll() is not None for daemon in self.daemons):
            logs = (f"--- {log.name}\n{log.read_text()[-1500:]}" for log in self.directory.glob("*.log"))
            raise AssertionError("\n".join(["the control plane has stopped", *logs]))
        with contextlib.suppress(OSError, ApiError):
            return bool(self.api.request("GET", path))
        return False

    def start(self) -> None:
        """Starts the daemons, and returns once pods can be created."""
        etcd, peers = f"http://{self.address}:2379", f"http://{self.address}:2380"
        self.start_daemon(
            "etcd",
            *(
                f"--listen-client-urls={etcd}",
                f"--advertise-client-urls={etcd}",
                f"--listen-peer-urls={peers}",
            ),
            *(f"--initial-advertise-peer-urls={peers}", f"--initial-cluster=default={peers}"),
            *("--data-dir=etcd", "--unsafe-no-fsync"),
        )
        (self.directory / "tokens.csv").write_text(
            f"{self.tokens['admin']},admin,1,system:masters\n"
            f"{self.tokens['kubelet']},system:node:guest,2,system:nodes\n"
        )
        self.start_daemon(
            "kube-apiserver",
            *(
                f"--etcd-servers={etcd}",
                f"--bind-address={self.address}",
                "--service-cluster-ip-range=10.96.0.0/16",
            ),
            *(f"--advertise-address={SERVICE_ADDRESS}", "--endpoint-reconciler-type=none"),
            *("--tls-cert-file=server.crt", "--tls-private-key-file=server.key", "--cert-dir=."),
            *("--token-auth-file=tokens.csv", "--authorization-mode=Node,RBAC", "--allow-privileged"),
            *("--service-account-key-file=server.crt", "--service-account-signing-key-file=server.key"),
            "--service-account-issuer=https://kubernetes.default.svc",
            # No controller would take the taint off a new node.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        wait_until(lambda: self.is_ready("/readyz"), "the API server", timeout=200)
        client = [f"--kubeconfig={self.api.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        self.start_daemon("kube-scheduler", *client)
        self.start_daemon(
            "kube-controller-manager", *client, f"--controllers={CONTROLLERS}", "--root-ca-file=ca.crt"
        )
        account = "/api/v1/namespaces/default/serviceaccounts/default"
        wait_until(lambda: self.is_ready(account), "the controllers", timeout=200)

    def stop(self) -> None:
        for daemon in self.daemons:
            daemon.kill()
            daemon.wait()


def become_qemu(directory: Path, qemu: list[str]) -> None:
    """Starts a control plane, and executes `qemu` with a NIC that leads to it."""
    # A guest that crashes while it boots is started again.
    shutil.rmtree(directory, ignore_errors=True)
    plane = ControlPlane(directory)
    plane.start()
    for name, token in plane.tokens.items():
        plane.write_kubeconfig(f"guest-{name}", token, SERVICE_ADDRESS)
    network = (
        "user,id=cluster,restrict=on,ipv6=off,net=10.96.0.0/24,"
        f"guestfwd=tcp:{SERVICE_ADDRESS}:443-cmd:/bin/busybox nc {plane.address} 6443,"
        f"hostfwd=tcp:{plane.address}:{PROXY_PORT}-{GUEST_ADDRESS}:{PROXY_PORT}"
    )
    os.execvp(qemu[0], [*qemu, "-netdev", network, "-device", "e1000,bus=pcie.0,netdev=cluster,romfile="])


if __name__ == "__main__":
    become_qemu(Path(sys.argv[1]), sys.argv[2:])
