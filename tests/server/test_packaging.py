"""Saltern works when installed outside the checkout. The dependencies are those already installed here."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PACKAGES = ("actors", "cluster", "kvcache", "router")


def run(*command, cwd):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), cwd=cwd, text=True, **pipes) as child:
        try:
            output, errors = child.communicate()
        finally:
            child.terminate()  # After a timeout. A kill would leave the soak's cluster running.
    assert child.returncode == 0, output + errors
    return output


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


def install(source, clone, folder):
    """Returns the command."""
    environment = folder / "venv"
    venv.create(environment, symlinks=True)
    site = next(environment.glob("lib/*/site-packages"))
    # A folder named in a .pth file has its own .pth files ignored, so the editable install is not seen.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = (environment / "bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation")
    run(*pip, "--no-index", "--ignore-installed", source, cwd=folder)

    shipped = run("git", "ls-files", *PACKAGES, cwd=clone).splitlines()
    assert shipped and [file for file in shipped if not (site / file).exists()] == []
    return str(environment / "bin/saltern")


def test_a_copy_installed_from_git_runs(clone, tiny_model, tmp_path):
    saltern = install(f"git+{clone.as_uri()}", clone, tmp_path)
    assert "every token" in run(saltern, "plan", tiny_model, cwd=tmp_path)


def test_a_copy_installed_from_a_wheel_passes_a_short_soak(clone, tiny_model, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=clone)  # From the sdist.
    saltern = install(next(tmp_path.glob("*.whl")), clone, tmp_path)
    report = json.loads(run(saltern, "soak", tiny_model, "--minutes", 0.4, "--json", cwd=tmp_path))
    assert report["requests"] > 10 and report["replicas_killed"] and report["redis_killed"]
