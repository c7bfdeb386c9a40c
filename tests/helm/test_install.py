"""RAYSERVICE_CRD names KubeRay's ray.io_rayservices.yaml. Without it, a RayService's fields go unchecked."""

import base64
import os
from pathlib import Path

import pytest

from tests.helm.api_server import ApiServer
from tests.helm.chart import CHART, EXAMPLES, helm, pod_templates
from tests.server.client import eventually

KINDS = "rayservices,podmonitors,deployments,services,secrets,configmaps,ingresses,networkpolicies,pdb"
EVERYTHING = {
    "image": {"pullSecrets": ["registry"]},
    "secrets": {"hubToken": "hub"},
    "maxSurgePercent": 25,
    "worker": {
        "runtimeClassName": "nvidia",
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"operator": "Exists"}],
    },
    "env": [{"name": "TZ", "value": "UTC"}],
    "modelCache": {"existingClaim": "models"},
    "diskTier": {"storageClassName": "local"},
    "ingress": {"enabled": True, "host": "llm.test", "className": "edge", "tlsSecret": "tls"},
    "networkPolicy": {"apiFrom": [{"namespaceSelector": {}}]},
}


def unchecked_kind(group, kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    server = ApiServer(tmp_path_factory.mktemp("kubernetes"))
    try:
        server.start()
        file = os.environ.get("RAYSERVICE_CRD")
        ray_service = Path(file).read_text() if file else unchecked_kind("ray.io", "RayService")
        for definition in ray_service, unchecked_kind("monitoring.coreos.com", "PodMonitor"):
            server.kubectl("apply", "--server-side", send=definition)
        eventually(lambda: {"rayservices", "podmonitors"} <= set(server.kubectl("api-resources").split()))
        server.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        yield server
    finally:
        server.stop()


def installed(kubernetes):
    items = kubernetes.get(KINDS, "-l", "app.kubernetes.io/part-of=saltern")["items"]
    return {(each["kind"], each["metadata"]["name"]): each for each in items}


def admit_pods(kubernetes, objects):
    """A RayService's schema checks far less of a pod than the creation of one does."""
    templates = (
        *pod_templates(objects["RayService", "saltern"]),
        objects["Deployment", "saltern-redis"]["spec"]["template"],
    )
    for template in templates:
        metadata = template["metadata"] | {"name": "trial"}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
        kubernetes.kubectl("create", "--dry-run=server", send=pod)


def test_install_upgrade_and_uninstall(kubernetes):
    def run(*arguments, values=None):
        return helm(*arguments, values=values, kubeconfig=kubernetes.kubeconfig)

    assert "port-forward service/saltern 8000" in run("install", "saltern", CHART)
    first = installed(kubernetes)
    redis = {key: base64.b64decode(text) for key, text in first["Secret", "saltern-redis"]["data"].items()}
    assert len(redis["password"]) >= 32
    assert redis["url"] == b"redis://:%s@saltern-redis:6379" % redis["password"]
    assert redis["password"].decode() not in str(first["RayService", "saltern"])
    assert first["RayService", "saltern"]["spec"]["serveService"]["metadata"]["name"] == "saltern"
    admit_pods(kubernetes, first)

    for example in EXAMPLES:
        run("upgrade", "saltern", CHART, "-f", example)
    run("upgrade", "saltern", CHART, "-f", CHART / "examples" / "tenants.yaml", values=EVERYTHING)
    last = installed(kubernetes)
    for secret in ("Secret", "saltern-redis"), ("Secret", "saltern-admin"):
        assert last[secret]["data"] == first[secret]["data"]
    assert {kind for kind, _ in last.keys() - first.keys()} == {"Ingress", "PodMonitor", "ConfigMap"}
    (workers,) = last["RayService", "saltern"]["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    assert (workers["minReplicas"], workers["maxReplicas"]) == (2, 10)
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    kubernetes.kubectl("create", send=runtime | {"metadata": {"name": "nvidia"}})
    admit_pods(kubernetes, last)
    kubernetes.kubectl("create", "--dry-run=server", send=run("get", "hooks", "saltern"))

    run("uninstall", "saltern")
    assert not installed(kubernetes)
