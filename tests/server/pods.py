"""The chart's pods as Ray nodes on loopback. This file plays the parts of KubeRay and of the Service."""

import itertools
import json
import shlex
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass

import httpx
import redis

from cluster.local.processes import free_port
from tests.helm.chart import container, groups, secret, serve_config, variables
from tests.server.client import eventually
from tests.server.ray_cluster import RayCluster

# What KubeRay adds to the pods of a RayService.
_EVERY_POD = {
    "RAY_timeout_ms_task_wait_for_death_info": "0",
    "RAY_gcs_server_request_timeout_seconds": "5",
    "RAY_SERVE_KV_TIMEOUT_S": "5",
}
_STORAGE = "uid"  # KubeRay names it after the cluster's.


def answers_200(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, timeout=5).status_code == 200
    return False


@dataclass(frozen=True)
class Pod:
    node: subprocess.Popen
    liveness_url: str
    url: str


class GcsRedis:
    """With the chart's redis.conf, and a folder as its volume."""

    def __init__(self, rendered, folder):
        self.port, self.password = free_port(), secret(rendered, "saltern-gcs", "password")
        self._settings = folder / "redis.conf"
        self._settings.write_text(secret(rendered, "saltern-gcs", "redis.conf").replace("/data", str(folder)))
        self.start()

    def start(self):
        command = ["redis-server", self._settings, "--bind", "127.0.0.1", "--port", str(self.port)]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def _answers(self):
        with suppress(redis.ConnectionError), redis.Redis("127.0.0.1", self.port, 0, self.password) as client:
            return client.ping()

    def forget_dashboard(self):
        """`ray start` waits for its dashboard unless it finds the last one's address. Starting beside it,
        the raylet's agent misses its 15 s on cores that all these nodes share. A pod has cores of its own."""
        with redis.Redis("127.0.0.1", self.port, 0, self.password) as client:
            client.hdel(f"RAY{_STORAGE}@KV", "@namespace_dashboard:dashboard")

    def kill(self):
        self._process.kill()
        self._process.wait()


class Pods:
    def __init__(self, rendered, gcs_redis, **environment):
        """`environment` takes the place of Secrets, and of the values that name a pod's own paths."""
        self.ray = RayCluster()
        self.gcs_redis = gcs_redis
        self.workers, self.ingresses = [], []
        self._config = serve_config(rendered)
        self._head, self._workers, self._ingresses = groups(rendered["RayService", "saltern"])
        self._environment = environment
        self._hosts = (f"127.0.0.{number}" for number in itertools.count(2))

    def start(self):
        self.start_head()
        for _ in range(self._workers["replicas"]):
            self.workers.append(self._start_pod(self._workers))
        for _ in range(self._ingresses["replicas"]):
            self.start_ingress()
        self.ray.apply(self._config, self._config["proxy_location"])

    def start_head(self):
        self.gcs_redis.forget_dashboard()
        storage = {
            "RAY_REDIS_ADDRESS": f"127.0.0.1:{self.gcs_redis.port}",
            "RAY_external_storage_namespace": _STORAGE,
        }
        self.head = self.ray.start_head(
            f"--redis-password={self.gcs_redis.password}",
            "--no-monitor",  # As KubeRay does.
            "--include-log-monitor=false",
            environment=self._variables(self._head) | storage,
        )

    def start_ingress(self):
        self.ingresses.append(self._start_pod(self._ingresses))
        return self.ingresses[-1]

    def is_ready(self, ingress):
        probe = container(self._ingresses["template"])["readinessProbe"]
        return answers_200(ingress.url + probe["httpGet"]["path"])

    def _start_pod(self, group):
        start, host, agent_port = group["rayStartParams"], next(self._hosts), free_port()
        (resources,) = shlex.split(start.get("resources", json.dumps({})))
        environment = self._variables(group) | {"SALTERN_INGRESS_HOST": host}
        node = self.ray.start_worker(start["num-cpus"], resources, agent_port, environment)
        path = container(group["template"])["livenessProbe"]["httpGet"]["path"]
        return Pod(node, f"http://127.0.0.1:{agent_port}{path}", f"http://{host}:{self.ray.ingress_port}")

    def _variables(self, group):
        written = {
            name: value for name, value in variables(group["template"]).items() if isinstance(value, str)
        }
        return _EVERY_POD | written | self._environment


class Service:
    """Its endpoints are the ingresses that pass the chart's readiness probe."""

    def __init__(self, pods):
        self._pods = pods
        self.endpoints = []
        self._closed = threading.Event()
        self._prober = threading.Thread(target=self._probe)
        self._prober.start()

    def _probe(self):
        while not self._closed.wait(1):
            self.endpoints = [each for each in list(self._pods.ingresses) if self._pods.is_ready(each)]

    def close(self):
        self._closed.set()
        self._prober.join()
