"""Each reason for giving up is a row of one table, and names what the user wrote."""

import ast
import inspect
import re
import sys
from pathlib import Path

import list_reasons
import pytest
import torch
from helpers import assert_same

import sferic
from sferic.ir.reasons import Reason

ROOT = Path(__file__).parents[3]
SOURCES = {
    path: path.read_text() for folder in ("jit", "ir", "executors") for path in (ROOT / folder).rglob("*.py")
}


def test_the_manual_lists_the_table():
    page = list_reasons.PAGE.read_text(encoding="utf-8")
    assert page.endswith(list_reasons.section()), "run tools/list_reasons.py"


def test_each_row_is_used():
    used = {name for text in SOURCES.values() for name in re.findall(r"\bReason\.([A-Z_]+)", text)}
    assert used == set(Reason.__members__) and len(Reason) == len(used)


def test_each_site_gives_a_row_and_its_details():
    calls = (
        node for text in SOURCES.values() for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)
    )
    sites = [call.args for call in calls if re.search(r"\b[Aa]bort$", ast.unparse(call.func))]
    assert len(sites) > 100
    for reason, *details in sites:
        assert not isinstance(reason, (ast.Constant, ast.JoinedStr)), ast.unparse(reason)
        if ast.unparse(reason).startswith("Reason."):
            assert Reason[reason.attr].sentence.count("{}") == len(details), reason.attr


def dual(x):
    with torch.autograd.forward_ad.dual_level():
        return x + 1


CONSTRUCTS = {
    "torch.autograd.forward_ad.dual_level is not traced": dual,
    "torch.func.functionalize is not traced": torch.func.functionalize(torch.sin),
    "torch.seed is not traced": lambda x: (torch.seed(), x)[1],
    "inspect.currentframe is not traced": lambda x: x + bool(inspect.currentframe()),
    "sys._getframe is written in C": lambda x: x + bool(sys._getframe()),
    "_functorch.maybe_get_level is written in C": lambda x: x + torch._C._functorch.maybe_get_level(x),
}


@pytest.mark.parametrize("sentence", CONSTRUCTS)
def test_the_user_reads_their_own_construct_and_a_hint(sentence):
    fn, x = CONSTRUCTS[sentence], torch.randn(3)
    with pytest.warns(UserWarning, match=sentence) as caught:
        assert_same((jitted := sferic.jit(fn))(x), fn(x))
    with pytest.raises(sferic.UnsupportedError, match=sentence) as raised:
        sferic.jit(fn, strict=True)(x)
    hints = (Reason.LIBRARY_FUNCTION.hint, Reason.C_FUNCTION.hint)
    warning, error, explanation = str(caught[0].message), str(raised.value), sferic.explain(jitted)
    assert warning.endswith(hints) and error.endswith(hints)
    assert any(line.endswith(hints) for line in explanation.splitlines())  # the pieces may follow
    for text in (warning, error, explanation):
        assert "pybind11" not in text and "mirror" not in text
