import os
import shutil
from pathlib import Path

import matplotlib
import pytest
from hypothesis import settings

from uda_nb.data.abdomen_phantom import write_abdomens
from uda_nb.data.heart_phantom import write_hearts
from uda_nb.files import build_once
from uda_nb.training.config import configure
from uda_nb.training.experiment import Experiment

matplotlib.use("Agg")
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def common_dir(tmp_path_factory):
    """A folder that all the workers of one test run share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def official_data(common_dir):
    """Phantoms under the real datasets' names: fold 0 and one or two more subjects of each domain."""

    def write(folder):
        write_hearts(folder / "mmwhs", subjects=6)
        write_abdomens(folder / "mmas", subjects=8)

    return build_once(common_dir / "official", write)


@pytest.fixture
def own_hearts(official_data, tmp_path):
    """A data folder with a copy of the hearts, which a test may alter."""
    shutil.copytree(official_data / "mmwhs", tmp_path / "data" / "mmwhs")
    return tmp_path / "data"


@pytest.fixture
def out_dir(common_dir, tmp_path):
    """An empty output folder whose phantoms and slices, but not stages, are cached across tests."""
    cache = tmp_path / "runs" / "cache"
    cache.mkdir(parents=True)
    for name in ["phantoms", "slices"]:
        (common_dir / name).mkdir(exist_ok=True)
        (cache / name).symlink_to(common_dir / name)
    return cache.parent


@pytest.fixture
def smoke(out_dir):
    """Makes experiments at the `smoke` preset."""

    def make(**parameters):
        return Experiment(configure(**{"preset": "smoke", "device": "cpu", "out_dir": out_dir} | parameters))

    return make


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("UDA_DATA"):
        pytest.skip("UDA_DATA is not set")

    def folder(name):
        path = Path(os.environ["UDA_DATA"]) / name
        if not path.is_dir():
            pytest.skip(f"UDA_DATA has no {name}")
        return path

    return folder
