import fine_tune
import hub
import pytest


def test_the_loss_follows_eagers():
    name = "distilbert/distilgpt2"
    if not hub.is_available(name):
        pytest.skip(f"{name} is NOT TESTED: it is not on disk, and the hub cannot be reached")
    losses = fine_tune.main(["--model", name, "--steps", "4"])
    assert losses["Sferic"] == pytest.approx(losses["eager"], abs=1e-3)
