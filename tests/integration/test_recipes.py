"""The manual's page on other libraries runs, and each of its recipes compiles something."""

import pytest
from test_manual import LIBRARIES, run_examples

import sferic

for package in ("accelerate", "diffusers", "lightning", "peft", "sentence_transformers", "timm"):
    pytest.importorskip(package)


def test_recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = run_examples(LIBRARIES).values()
    jitted = [value for value in values if isinstance(value, sferic.module.JittedModule)]
    assert len(jitted) == LIBRARIES.read_text().count("= sferic.jit(")
    assert all(sferic.stats(module).compiles for module in jitted)
