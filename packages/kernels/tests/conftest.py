import os
from pathlib import Path

import matplotlib
import pytest

matplotlib.use("Agg")


@pytest.fixture
def recordings():
    if "NEUROBASIS_TEST_DATA" not in os.environ:
        pytest.skip("NEUROBASIS_TEST_DATA does not name the folder of real recordings")
    return Path(os.environ["NEUROBASIS_TEST_DATA"]) / "kernels"
