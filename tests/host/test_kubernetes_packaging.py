"""The manifests, the chart and the Containerfile."""

import re

import pytest

from harness import ROOT, conda_env, prepared, run
from harness.api_server import parse_yaml

pytestmark = pytest.mark.needs("kubernetes-lint")

MANIFESTS = ROOT / "packaging/kubernetes"
CHART = ROOT / "packaging/helm/rdmaproxy"
VARIED = [
    *("--set", "existingConfigMap=rdma-devices,runtimeClass.create=true,cdi=false"),
    *("--set", "imagePullSecrets[0].name=secret,podAnnotations.team=a,kubeletDir=/data/kubelet"),
]
DRA = ["--set", "driver=dra"]


def linter(name):
    return prepared("kubernetes-lint") / "bin" / name


def helm(*arguments, check=True):
    return run(conda_env("kubernetes-lint") / "bin/helm", *arguments, check=check)


def render(directory, *options):
    path = directory / "rendered.yaml"
    path.write_text(helm("template", "rdmaproxy", CHART, *options).stdout)
    return path


def objects(path):
    """By kind."""
    return {each["kind"]: each for each in parse_yaml(path.read_text())}


def validate(*paths, check=True):
    return run(linter("kubernetes-validate"), "--strict", *paths, check=check)


def test_yamllint():
    rules = "{extends: default, rules: {document-start: disable, line-length: {max: 120}}}"
    yamllint = conda_env("kubernetes-lint") / "bin/yamllint"
    run(yamllint, "--strict", "-d", rules, MANIFESTS, CHART / "Chart.yaml", CHART / "values.yaml")


def test_the_manifests_fit_the_kubernetes_schemas(tmp_path):
    paths = sorted(MANIFESTS.glob("*.yaml"))
    assert validate(*paths).stdout.count("passed for resource") == sum(len(objects(path)) for path in paths)
    misspelt = tmp_path / "misspelt.yaml"
    misspelt.write_text((MANIFESTS / "daemonset.yaml").read_text().replace("hostPID", "hostPid"))
    assert validate(misspelt, check=False).status != 0


@pytest.mark.parametrize(
    "options, count", [([], 6), (VARIED, 6), (DRA, 15)], ids=["defaults", "varied", "dra"]
)
def test_the_chart_passes_helm_lint_and_the_schemas(tmp_path, options, count):
    helm("lint", "--strict", CHART, *options)
    assert validate(render(tmp_path, *options)).stdout.count("passed for resource") == count


def test_the_chart_refuses_a_misspelt_value():
    result = helm("template", CHART, "--set", "kubeletDirectory=/data", check=False)
    assert result.status != 0 and "kubeletDirectory" in result.stderr


def test_the_plain_daemonset_has_the_pod_that_the_guest_tests_run(tmp_path):
    rendered = objects(render(tmp_path, "--set", "existingConfigMap=rdma-devices"))
    shipped = objects(MANIFESTS / "daemonset.yaml")
    chart, plain = (each["DaemonSet"]["spec"]["template"]["spec"] for each in (rendered, shipped))
    assert chart == plain
    assert plain["containers"][0]["image"] == run("rdmaproxy", "--version").stdout.strip().replace(" ", ":")


def test_the_shipped_configurations_offer_what_the_example_pod_asks_for(tmp_path):
    [wanted] = objects(MANIFESTS / "example-pod.yaml")["Pod"]["spec"]["containers"][0]["resources"]["limits"]
    sources = MANIFESTS / "configmap.yaml", render(tmp_path)
    texts = [objects(source)["ConfigMap"]["data"]["config.json"] for source in sources]
    [documented] = re.findall(r"```json\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    for text in [*texts, documented]:
        (tmp_path / "config.json").write_text(text)
        result = run("rdmaproxy", "device-plugin", "--config", tmp_path / "config.json", "--check")
        assert result.stdout.startswith(f"{wanted}: ") and "configList" not in result.stderr


@pytest.mark.needs("cluster")
def test_containerd_reads_the_documented_handlers(tmp_path):
    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    for handler, block in zip(["rdmaproxy-runsc", "rdmaproxy"], blocks, strict=True):
        (tmp_path / "config.toml").write_text(block)
        containerd = prepared("cluster") / "root/usr/bin/containerd"
        dump = run(containerd, "--config", tmp_path / "config.toml", "config", "dump")
        assert f".containerd.runtimes.{handler}.options]" in dump.stdout and "Ignoring" not in dump.stderr


def test_hadolint():
    run(linter("hadolint"), ROOT / "packaging/Containerfile")
