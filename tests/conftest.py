import os

import pytest
import torch

import sferic.diagnostics.internal_errors


@pytest.fixture(autouse=True, scope="session")
def private_kernel_cache(tmp_path_factory):
    """Every run of the tests really compiles its kernels, and makes its traces."""
    is_worker, own = "PYTEST_XDIST_WORKER" in os.environ, tmp_path_factory.getbasetemp()
    folder = own.parent if is_worker else own  # the workers of one run share their builds
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SFERIC_CACHE_DIR", str(folder / "sferic"))
        patch.setenv("SFERIC_STORE_TRACES", "0")
        patch.setenv("TRITON_CACHE_DIR", str(folder / "triton"))
        if is_worker:
            torch.set_num_threads(1)  # the workers already fill the cores
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def internal_errors(monkeypatch):
    """A bug that Sferic works around fails the test, whatever its filters, unless the test clears this."""
    met, note = [], sferic.diagnostics.internal_errors.note
    monkeypatch.setattr(
        sferic.diagnostics.internal_errors, "note", lambda known, bug: met.append(bug) or note(known, bug)
    )
    yield met
    assert not met
