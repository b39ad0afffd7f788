"""A small client of the Kubernetes API server, which is much quicker than `kubectl` under emulation."""

import http.client
import json
import ssl
import urllib.parse
from pathlib import Path
from typing import Any

from .process import run

Json = dict[str, Any]

# The kinds that the tests use which are in no namespace.
CLUSTER_KINDS = {"Node", "Namespace", "DeviceClass", "ResourceSlice"}
# The API groups of the kinds that are not in the core group.
GROUPS = {
    "resource.k8s.io": ["DeviceClass", "ResourceSlice", "ResourceClaim", "ResourceClaimTemplate"],
    "discovery.k8s.io": ["EndpointSlice"],
    "apps": ["DaemonSet", "Deployment"],
}


class ApiError(Exception):
    """A response that is no success."""

    def __init__(self, status: int, text: str):
        super().__init__(f"{status}: {text}")
        self.status = status


def parse_yaml(text: str) -> list[Json]:
    """Returns the documents of a YAML text, by the system's PyYAML."""
    script = "import json, sys, yaml; print(json.dumps(list(filter(None, yaml.safe_load_all(sys.argv[1])))))"
    documents: list[Json] = json.loads(run("/usr/bin/python3", "-c", script, text).stdout)
    return documents


def path_of(kind: str, name: str = "", namespace: str = "default") -> str:
    """Returns the URL path of an object, or without `name` of all objects of its kind."""
    group = next((f"/apis/{group}" for group, kinds in GROUPS.items() if kind in kinds), "/api")
    scope = "" if kind in CLUSTER_KINDS else f"/namespaces/{namespace}"
    plural = kind.lower() + ("es" if kind.endswith("s") else "s")
    return f"{group}/v1{scope}/{plural}/{name}".rstrip("/")


class ApiServer:
    """The server of a kubeconfig file that `harness.control_plane` wrote. It is for one thread."""

    def __init__(self, kubeconfig: Path):
        self.kubeconfig = kubeconfig
        config = json.loads(kubeconfig.read_text())
        cluster = config["clusters"][0]["cluster"]
        self.token = config["users"][0]["user"]["token"]
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(kubeconfig.with_name(cluster["certificate-authority"]))
        host = urllib.parse.urlsplit(cluster["server"]).netloc
        self.connection = http.client.HTTPSConnection(host, context=context, timeout=200)

    def request(self, method: str, path: str, body: Json | None = None) -> Any:
        """Returns the response, parsed if it is JSON. The body of a PATCH is a merge patch."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        for is_last in (False, True):
            try:
                self.connection.request(method, path, json.dumps(body) if body else None, headers)
                response = self.connection.getresponse()
                text = response.read().decode()
                break
            except (OSError, http.client.HTTPException):
                # The server closes a connection that has been idle.
                self.connection.close()
                if is_last:
                    raise
        if response.status >= 300:
            raise ApiError(response.status, text)
        return json.loads(text) if text.startswith("{") else text

    def get(self, kind: str, name: str, namespace: str = "default") -> Any:
        """Returns an object, or None if there is none."""
        try:
            return self.request("GET", path_of(kind, name, namespace))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def items(self, kind: str, namespace: str = "default") -> list[Json]:
        found: list[Json] = self.request("GET", path_of(kind, "", namespace))["items"]
        return found

    def create(
        self, kind: str, name: str, spec: Json, namespace: str = "default", dry_run: bool = False
    ) -> Any:
        """Returns the object as the server has stored it, or would."""
        path = path_of(kind, "", namespace) + ("?dryRun=All" if dry_run else "")
        return self.request("POST", path, {"metadata": {"name": name}, "spec": spec})

    def patch(self, kind: str, name: str, patch: Json, namespace: str = "default") -> None:
        self.request("PATCH", path_of(kind, name, namespace), patch)

    def delete(self, kind: str, name: str = "", namespace: str = "default") -> None:
        """Deletes an object, or without `name` all of its kind, and does not wait for them to go."""
        self.request("DELETE", path_of(kind, name, namespace))
