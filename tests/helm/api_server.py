"""A real kube-apiserver and etcd on loopback. No controller runs, so objects are checked and stored only."""

import json
import os
import secrets
import subprocess

from cluster.local.processes import free_port
from tests.helm.chart import program
from tests.server.client import eventually


class ApiServer:
    def __init__(self, folder):
        self._folder = folder
        self._processes = []
        self.kubeconfig = folder / "kubeconfig"

    def start(self):
        folder, token, port = self._folder, secrets.token_hex(16), free_port()
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        key = folder / "accounts.key"
        subprocess.run([program("openssl"), "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        self._run(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            unsafe_no_fsync="true",
        )
        self._run(
            "kube-apiserver",
            etcd_servers=clients,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            cert_dir=folder,
            endpoint_reconciler_type="none",
            token_auth_file=folder / "tokens",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_account_issuer="saltern-test",
            service_cluster_ip_range="10.0.0.0/24",
            # Controllers would make the default account, and release a claim that is deleted.
            disable_admission_plugins="ServiceAccount,StorageObjectInUseProtection",
        )
        server = {
            "server": f"https://127.0.0.1:{port}",
            "certificate-authority": str(folder / "apiserver.crt"),
        }
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(config))
        self.kubeconfig.chmod(0o600)
        eventually(lambda: self.kubectl("get", "--raw", "/readyz", check=False) == "ok", 120)

    def _run(self, name, **flags):
        command = [program(name), *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items())]
        with (self._folder / f"{name}.log").open("w") as log:
            self._processes.append(subprocess.Popen(command, stdout=log, stderr=log, env={}))

    def kubectl(self, *arguments, send=None, check=True):
        done = subprocess.run(
            [program("kubectl"), "--kubeconfig", self.kubeconfig, *arguments, *(["-f", "-"] if send else [])],
            input=send if isinstance(send, str) else json.dumps(send),
            capture_output=True,
            text=True,
            env={"PATH": os.environ["PATH"], "HOME": str(self._folder)},
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def stop(self):
        for process in self._processes:
            process.kill()
            process.wait()
