import sys

import pytest


@pytest.fixture(autouse=True)
def fresh_accelerator():
    """accelerate keeps its precision for the whole process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
