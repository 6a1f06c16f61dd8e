"""The manual's examples run and print what it shows, and the files and headings that it names exist.

The `python` blocks of a page run in order, as one script. A `text` block that comes right after one is what
that block prints, and `...` in it stands for any text.
"""

import contextlib
import doctest
import io
import pathlib
import re
import subprocess
import sys
import unittest
import warnings

import pytest
import torch
from ranks import on_two_ranks

import sferic

ROOT = pathlib.Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
REGISTERING = [DOCS / "architecture.md", DOCS / "extending.md"]  # they add to tables that all calls share
DISTRIBUTED = DOCS / "distributed.md"
LIBRARIES = DOCS / "libraries.md"  # which the integration tests run
IMPORTS = "import torch, sferic\nimport torch.nn.functional as F\n"
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def run_examples(page):
    """Returns the script's globals. An example that Sferic warns of, as when it runs eagerly, fails."""
    text, names = page.read_text(), {"__name__": "manual"}
    exec(IMPORTS, names)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Sferic")
        warnings.filterwarnings("error", category=sferic.InternalErrorWarning)
        if not torch.cuda.is_available():
            warnings.filterwarnings("ignore", "Sferic runs .* without a CUDA graph")
        for example in EXAMPLE.finditer(text):
            (source, shown), line = example.groups(), text.count("\n", 0, example.start(1))
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile("\n" * line + source, str(page), "exec"), names)
            printed = output.getvalue().rstrip("\n") + "\n"
            if shown is not None and not doctest.OutputChecker().check_output(
                shown, printed, doctest.ELLIPSIS
            ):
                raise AssertionError(f"the example at {page.name}:{line} prints this instead:\n{printed}")
    return names


@each([p for p in PAGES if EXAMPLE.search(p.read_text()) and p not in (*REGISTERING, DISTRIBUTED, LIBRARIES)])
def test_examples_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for value in run_examples(page).values():
        if isinstance(value, type) and issubclass(value, unittest.TestCase) and value.__module__ == "manual":
            result = unittest.defaultTestLoader.loadTestsFromTestCase(value).run(unittest.TestResult())
            assert result.testsRun and not [*result.errors, *result.failures]


@each(REGISTERING)
def test_examples_run_in_a_process_of_their_own(page):
    subprocess.run([sys.executable, __file__, page], check=True)


@on_two_ranks
def test_examples_for_many_devices_run(rank):
    assert "model" in run_examples(DISTRIBUTED)


@pytest.mark.parametrize(
    "text, error",
    [
        ("```python\nprint(1 + 1)\n```\n\n```text\n3\n```\n", "page.md:1 prints this instead:\n2"),
        ("```python\nsferic.jit(lambda x: x.data_ptr())(torch.ones(1))\n```\n", "eagerly"),
    ],
)
def test_a_stale_example_is_noticed(text, error, tmp_path):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises((AssertionError, Warning), match=error):
        run_examples(tmp_path / "page.md")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


@each(PAGES)
def test_the_files_that_a_page_names_exist(page):
    """A path may leave out the folders at its front, as one does beside the name of its folder."""
    folders = ("jit", "ir", "executors", "tests", "tools", "examples", "docs", ".ci")
    paths = [f"/{path.relative_to(ROOT).as_posix()}" for name in folders for path in (ROOT / name).rglob("*")]
    paths += [f"/{name}" for name in (*folders, "script.py", "train.py")]  # the last two are the reader's
    commands = [body for language, body in FENCED.findall(page.read_text()) if language == "sh"]
    words = " ".join([*re.findall(r"`([^`\n]+)`", FENCED.sub("", page.read_text())), *commands]).split()
    named = [word for word in words if re.fullmatch(r"[\w.]+(/[\w.]*)+|\w+\.(py|h|svg)", word)]
    assert [name for name in named if not any(path.endswith(f"/{name.rstrip('/')}") for path in paths)] == []


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_readme_takes_its_figures_from_the_benchmarks():
    readme, benchmarks = (
        {*re.findall(r"[\d.]+x\b", p.read_text())} for p in (PAGES[0], DOCS / "benchmarks.md")
    )
    assert readme and readme <= benchmarks


if __name__ == "__main__":
    run_examples(pathlib.Path(sys.argv[1]))
