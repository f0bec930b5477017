import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# The suite never touches the user's own kernel cache. Parallel test workers inherit this one.
if "TILEWRIGHT_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="tilewright-tests-")
    os.environ["TILEWRIGHT_CACHE_DIR"] = _cache.name

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def set_threads():
    """`tw.set_num_threads`, undone after the test."""
    import tilewright as tw

    before = tw.get_num_threads()
    yield tw.set_num_threads
    tw.set_num_threads(before)
