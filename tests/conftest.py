import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings
from support import SEED

# The suite never touches the user's own kernel cache. Parallel test workers inherit this one.
if "TILEWRIGHT_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="tilewright-tests-")
    os.environ["TILEWRIGHT_CACHE_DIR"] = _cache.name
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(_cache.name, "torch")  # where AOTAutograd's is

# Every program and body is verified after each pass.
os.environ["TILEWRIGHT_VERIFY"] = "1"

settings.register_profile(
    "seeded", derandomize=False, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    config.option.hypothesis_seed = SEED


def pytest_collection_modifyitems(config, items):
    """A test with an `isa` parameter covers every instruction set at once, so reruns leave it out."""
    if "TILEWRIGHT_ISA" in os.environ:
        config.hook.pytest_deselected(items=[item for item in items if "isa" in item.fixturenames])
        items[:] = [item for item in items if "isa" not in item.fixturenames]


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"TILEWRIGHT_SEED={SEED} repeats this sample of cases.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbidding_skips((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbidding_skips((yield))


def _forbidding_skips(report):
    """CI installs every tool, so it skips only a test that does not apply: "only on Linux", or no cases."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(("only ", "got empty parameter set")):
            report.outcome = "failed"
            report.longrepr = f"Skipped in CI: {reason}. Install what the test lacks in .ci/run."
    return report


@pytest.fixture
def set_threads():
    """`tw.set_num_threads`, undone after the test."""
    import tilewright as tw

    before = tw.get_num_threads()
    yield tw.set_num_threads
    tw.set_num_threads(before)
