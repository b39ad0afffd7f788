"""The manifests, the chart and the Containerfile."""

import json
import re

import pytest

from harness import ROOT, conda_env, prepared, run

pytestmark = pytest.mark.needs("kubernetes-lint")

MANIFESTS = ROOT / "packaging/kubernetes"
CHART = ROOT / "packaging/helm/rdmaproxy"
VARIED = [
    *("--set", "existingConfigMap=rdma-devices,runtimeClass.create=true,cdi=false"),
    *("--set", "imagePullSecrets[0].name=secret,podAnnotations.team=a,kubeletDir=/data/kubelet"),
]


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
    script = "import json, sys, yaml; print(json.dumps(list(yaml.safe_load_all(open(sys.argv[1])))))"
    return {each["kind"]: each for each in json.loads(run(linter("python"), "-c", script, path).stdout)}


def validate(*paths, check=True):
    return run(linter("kubernetes-validate"), "--strict", *paths, check=check)


def test_yamllint():
    rules = "{extends: default, rules: {document-start: disable, line-length: {max: 120}}}"
    yamllint = conda_env("kubernetes-lint") / "bin/yamllint"
    run(yamllint, "--strict", "-d", rules, MANIFESTS, CHART / "Chart.yaml", CHART / "values.yaml")


def test_the_manifests_fit_the_kubernetes_schemas(tmp_path):
    paths = sorted(MANIFESTS.glob("*.yaml"))
    assert validate(*paths).stdout.count("passed for resource") == len(paths)
    misspelt = tmp_path / "misspelt.yaml"
    misspelt.write_text((MANIFESTS / "daemonset.yaml").read_text().replace("hostPID", "hostPid"))
    assert validate(misspelt, check=False).status != 0


@pytest.mark.parametrize("options", [[], VARIED], ids=["defaults", "varied"])
def test_the_chart_passes_helm_lint_and_the_schemas(tmp_path, options):
    helm("lint", "--strict", CHART, *options)
    assert validate(render(tmp_path, *options)).stdout.count("passed for resource") == 2


def test_the_chart_refuses_a_misspelt_value():
    result = helm("template", CHART, "--set", "kubeletDirectory=/data", check=False)
    assert result.status != 0 and "kubeletDirectory" in result.stderr


def test_the_chart_makes_the_pod_that_the_guest_tests_run(tmp_path):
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


def test_hadolint():
    run(linter("hadolint"), ROOT / "packaging/Containerfile")
