"""Under --no-skips, a test that a missing program or package would skip fails. Only GPU tests may skip."""

import os
import subprocess

import pytest

# Triton reads this as it is imported, which transformers may do for any test.
if not subprocess.getoutput("nvidia-smi -L").startswith("GPU"):
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail skipped tests, except those marked gpu")


def _fail_if_skipped(report, node):
    excused = node.get_closest_marker("gpu") or hasattr(report, "wasxfail")
    if report.skipped and not excused and node.config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector)


@pytest.fixture(scope="session")
def tool_tokenizer(tmp_path_factory):
    """A folder with a tokenizer whose template has tools."""
    from tests.unit.text.kit import with_tool_template  # Only once Triton's variable is set.

    path = tmp_path_factory.mktemp("tokenizer")
    with_tool_template().save_pretrained(path)
    return path
