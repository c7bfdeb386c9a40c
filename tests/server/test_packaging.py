"""Saltern works when installed outside the checkout. The dependencies are those already installed here."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from cluster.local.processes import ServerProcess
from tests.server.client import Client

CHECKOUT = Path(__file__).parents[2]
PACKAGES = ("actors", "cluster", "kvcache", "router")


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The files that git does not ignore, as they are now, in a repository of their own."""
    folder = tmp_path_factory.mktemp("clone")
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    ).splitlines():
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    run("git", *identity, "commit", "-qm", "Copy", "--no-verify", cwd=folder)
    return folder


def from_wheel(clone, folder):
    run(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=clone
    )  # By way of the sdist.
    return next(folder.glob("*.whl"))


def from_git(clone, folder):
    return f"git+{clone.as_uri()}"


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_an_installed_copy_serves(source, clone, tiny_model, tmp_path):
    environment = tmp_path / "venv"
    venv.create(environment, symlinks=True)
    site = next(environment.glob("lib/*/site-packages"))
    # A folder named in a .pth file has its own .pth files ignored, so the editable install is not seen.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = (environment / "bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation")
    run(*pip, "--no-index", "--ignore-installed", source(clone, tmp_path), cwd=tmp_path)

    shipped = [
        file.relative_to(clone) for name in PACKAGES for file in (clone / name).rglob("*") if file.is_file()
    ]
    assert [file for file in shipped if not (site / file).exists()] == []
    server = ServerProcess([tiny_model], tmp_path / "log", command=[str(environment / "bin/saltern")])
    try:
        server.wait_until_ready(240)
        assert Client(server.url).complete([5, 6, 7]).usage["completion_tokens"] == 8
    finally:
        assert server.stop() == 0
