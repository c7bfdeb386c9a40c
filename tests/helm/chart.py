"""The chart as helm renders it."""

import base64
import json
import os
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import yaml

CHART = Path(__file__).parents[2] / "helm"
EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is missing; `make tools` gets it")


class HelmError(Exception):
    pass


def helm(*arguments, values=None, kubeconfig=os.devnull):
    command = [program("helm"), "--kubeconfig", kubeconfig, *arguments, *(["-f", "-"] if values else [])]
    with TemporaryDirectory() as home:  # No cluster, proxy or plugin of the user's.
        environment = {"PATH": os.environ["PATH"], "HOME": home}
        done = subprocess.run(
            command, input=json.dumps(values), capture_output=True, text=True, env=environment
        )
    if done.returncode:
        raise HelmError(done.stderr)
    return done.stdout


def render(*arguments, release="saltern", **values):
    """By kind and name. Unless `service.legacy` is given, as a first install would be."""
    values["service"] = {"legacy": "none"} | values.get("service", {})
    documents = yaml.safe_load_all(helm("template", release, CHART, *arguments, values=values))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents if each}


def serve_config(rendered):
    return yaml.safe_load(rendered["RayService", "saltern"]["spec"]["serveConfigV2"])


def groups(service):
    """The head's, the workers' and the ingresses'."""
    cluster = service["spec"]["rayClusterConfig"]
    return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


def pod_templates(service):
    return [group["template"] for group in groups(service)]


def container(pod):
    return pod["spec"]["containers"][0]


def variables(pod):
    """Each one's value, or where that comes from."""
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container(pod)["env"]}


def secret(rendered, name, key):
    return base64.b64decode(rendered["Secret", name]["data"][key]).decode()
