import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of public test data."""
    folder = os.environ.get("CLAGENT_TEST_DATA")
    if not folder:
        pytest.skip("set CLAGENT_TEST_DATA to the folder of test data")
    return Path(folder)
