"""`python -m sferic`. The page is tested in Chromium, if there is one."""

import html
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from sferic.__main__ import main

MARKUP = "</script><img src=x onerror=\"document.title='broken'\"><!--"
SCRIPT = f"""
import sys, torch, sferic, neighbour

@sferic.jit
def gate(x, weight):
    hidden = x @ weight  # {MARKUP}
    squashed = hidden.tanh()
    return squashed * x

@sferic.jit(transforms=[lambda trace: trace])
def stamp(x):
    return x + x.data_ptr() % 2

def odd(values):
    return values[{MARKUP!r}].exp()

odd.__qualname__ = {MARKUP!r} + "\\x1b[2J"
weight = torch.randn(64, 64, requires_grad=True)
for dtype in (torch.float32, torch.float32, torch.float32, torch.float64):
    gate(torch.randn(8, 64, dtype=dtype), weight.to(dtype)).sum().backward()
stamp(weight), stamp(weight)
sferic.jit(odd)({{{MARKUP!r}: torch.ones(3)}})
print("arguments:", sys.argv[1:], __name__)
sys.exit(3)
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "script.py").write_text(SCRIPT)
    (folder / "neighbour.py").write_text("")
    command = ["run", "--html", str(folder / "page.html"), str(folder / "script.py"), "--html", "its own"]
    done = subprocess.run([sys.executable, "-m", "sferic", *command], capture_output=True, text=True)
    return done, folder / "page.html"


def test_report_covers_every_function(finished):
    done, _ = finished
    assert done.returncode == 3, done.stderr
    assert "arguments: ['--html', 'its own'] __main__" in done.stdout
    for expected in (
        "2 compiled, 2 cache hits",
        "dtype",
        "stamp (eager calls: 2)",
        "script.py:12: `data_ptr`",
    ):
        assert expected in done.stdout
    assert re.search(r"Time in forward, over 4 runs.*\n(.*\n)?.*% +c_tanh_mul", done.stdout)
    assert "Time in backward" in done.stdout and "\x1b" not in done.stdout


def test_page_needs_nothing_else_and_holds_no_markup_of_the_users(finished):
    page = finished[1].read_text()
    assert "<img" not in page and "<!--" not in page and page.count("</script>") == 2
    assert not re.search(r"https?:|<link|\bsrc=\"", page)


# Runs in a frame around the page, since the page itself admits no other script.
DRIVER = """<!doctype html><pre id=out></pre><iframe width=1400 height=800 src=page.html></iframe><script>
document.querySelector("iframe").onload = ({target}) => {
  const page = target.contentDocument, seen = {};
  const texts = (selector) => [...page.querySelectorAll(selector)].map((node) => node.textContent);
  const marked = (pane) => texts(`#${pane} :is(.linked, .chosen) .text`);
  const click = (selector, text) =>
    [...page.querySelectorAll(selector)].find((n) => n.textContent.includes(text)).click();
  const select = (id, index) => {
    page.getElementById(id).selectedIndex = index;
    page.getElementById(id).dispatchEvent(new Event("change"));
  };
  click("#source .live", "hidden.tanh()");
  Object.assign(seen, {trace: marked("trace"), kernel: marked("kernel"), times: texts("#times .name")});
  click("#kernel .live", " * v");
  seen.source = marked("source");
  select("pass", 0);
  seen.interpreted = marked("trace");
  page.dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowUp"}));
  seen.above = marked("source");
  seen.curve = page.querySelector("#memory .edge").getBBox().width;
  click("nav button", "Backward");
  click("#source .live", "hidden.tanh()");
  seen.backward = marked("trace");
  select("function", 1);
  seen.fallback = marked("source");
  select("function", 2);
  click("nav button", "Guards");
  Object.assign(seen, {functions: texts("#function option"), guards: texts("#trace .text").join("")});
  Object.assign(seen, {images: page.images.length, title: page.title});
  document.getElementById("out").textContent = JSON.stringify(seen);
};
</script>"""


def test_page_in_a_browser(finished, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs Chromium")
    driver = finished[1].with_name("driver.html")
    driver.write_text(DRIVER)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", f"--user-data-dir={tmp_path}"]
    flags += ["--allow-file-access-from-files", *["--no-sandbox"] * (os.geteuid() == 0), "--dump-dom"]
    document = subprocess.run([browser, *flags, driver.as_uri()], capture_output=True, text=True, timeout=120)
    seen = json.loads(html.unescape(re.search(r'<pre id="out">(.*?)</pre>', document.stdout)[1]))

    def are(lines, *parts):
        return len(lines) == len(parts) and all(part in line for part, line in zip(parts, lines))

    assert are(seen["trace"], "c_tanh_mul(") and "tanh" in seen["kernel"][0], seen
    assert are(seen["source"], "return squashed * x") and are(
        seen["interpreted"], "torch.mul(squashed, x)"
    ), seen
    assert are(seen["above"], "squashed = ") and "tanh_backward" in seen["backward"][-1], seen
    assert are(seen["fallback"], "data_ptr()") and "c_tanh_mul" in seen["times"] and seen["curve"] >= 2, seen
    assert seen["functions"][2].startswith(MARKUP) and "onerror" in seen["guards"]
    assert (seen["images"], seen["title"]) == (0, "script.py · Sferic")


@pytest.fixture
def command_line(monkeypatch, tmp_path, capsys):
    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["sferic", *arguments])
        monkeypatch.setattr(sys, "path", list(sys.path))
        try:
            return main(), *capsys.readouterr()
        except SystemExit as exit_:
            return exit_.code, *capsys.readouterr()

    return run


def test_script_that_fails_still_gets_its_report(command_line, tmp_path):
    (tmp_path / "bad.py").write_text("import sferic, torch\nsferic.jit(torch.sin)(torch.ones(2))\n1 / 0\n")
    status, out, err = command_line("run", "--html", "page.html", "bad.py")
    assert status == 1 and "1 compiled" in out and (tmp_path / "page.html").exists()
    assert "ZeroDivisionError" in err and "runpy" not in err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["absent.py"], "there is no script at absent.py"),
        (["--html", "absent/page.html", "script.py"], "cannot write a page"),
        (["--html", "script.py", "script.py"], "script.py is a script"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(command_line, tmp_path, arguments, complaint):
    (tmp_path / "script.py").write_text("print('ran')")
    status, out, err = command_line("run", *arguments)
    assert status == 2 and complaint in err and "ran" not in out
    assert (tmp_path / "script.py").read_text() == "print('ran')"


def test_doctor_says_what_works_and_why_not(command_line, monkeypatch):
    status, out, _ = command_line("doctor")
    assert status == 0 and re.search(r"^c +works for cpu", out, re.MULTILINE)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert re.search(r"^c +does not work: no C compiler", command_line("doctor")[1], re.MULTILINE)
