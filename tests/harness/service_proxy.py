"""Carries the API server's calls of webhooks to their pods, in place of kube-proxy and a route to the pods.

It is an HTTP proxy, which the API server asks to CONNECT to `SERVICE.NAMESPACE.svc:443`.
"""

import contextlib
import select
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator

from .control_plane import PROXY_PORT

# Gives the address and port of a pod behind a Service, from the Service's name and namespace.
Resolve = Callable[[str, str], tuple[str, int]]


def relay(one: socket.socket, other: socket.socket) -> None:
    """Copies both ways until either side closes."""
    while True:
        for source in select.select([one, other], [], [])[0]:
            if not (data := source.recv(1 << 16)):
                return
            (other if source is one else one).sendall(data)


@contextlib.contextmanager
def service_proxy(address: str, resolve: Resolve) -> Iterator[None]:
    """Runs the proxy on `address`, in threads."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            service, namespace, _ = self.rfile.readline().decode().split()[1].split(".", 2)
            while self.rfile.readline().strip():
                pass
            # A Service that has no pod yet fails the call, as in any cluster.
            with contextlib.suppress(OSError, LookupError):
                with socket.create_connection(resolve(service, namespace)) as pod:
                    self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                    relay(self.connection, pod)

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True

    with Server((address, PROXY_PORT), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
