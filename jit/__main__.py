"""The command line: `python -m sferic run script.py` and `python -m sferic doctor`."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from sferic.diagnostics.doctor import diagnose
from sferic.diagnostics.report.page import format_page
from sferic.diagnostics.report.recording import Recording
from sferic.diagnostics.report.text import format_report


def main() -> Any:
    parser = argparse.ArgumentParser(prog="python -m sferic", description="Look into what Sferic does.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say which executors work here, and why the others do not")
    run = commands.add_parser("run", help="run a script, and report on the jitted functions that it calls")
    run.add_argument("--html", type=Path, metavar="PAGE", help="also write the report as one HTML page")
    run.add_argument("script", type=Path)
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="all that follows is the script's")
    options = parser.parse_args()
    if options.command == "doctor":
        for subject, finding in diagnose():
            print(f"{subject:<9} {finding}", flush=True)
        return 0
    page = options.html and options.html.absolute()  # the script may change the working directory
    if not options.script.is_file():
        run.error(f"there is no script at {options.script}")
    if page and (page.is_dir() or not os.access(page.parent, os.W_OK) or not page.parent.is_dir()):
        run.error(f"cannot write a page to {options.html}")
    if page and (page.suffix == ".py" or (page.exists() and page.samefile(options.script))):
        run.error(f"--html takes the page to write, and {options.html} is a script")
    return _run(options.script, options.arguments, page)


def _run(script: Path, arguments: list[str], page: Path | None) -> Any:
    recording = Recording()
    with recording.observing():
        status = _execute(script, arguments)
    print(format_report(recording), flush=True)
    if page is not None:
        page.write_text(format_page(recording, script.name), encoding="utf-8")
        print(f"\nWrote {page}")
    elif "--html" in arguments:
        print("\nThe script was given --html. For Sferic's page, put that option before the script.")
    return status


def _execute(script: Path, arguments: list[str]) -> Any:
    """As `python script` would. Returns the exit status, since a script that fails has a report too."""
    path = str(script.absolute())
    sys.argv = [path, *arguments]
    sys.path[: not sys.flags.safe_path] = [] if sys.flags.safe_path else [str(script.resolve().parent)]
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as exit_:
        return exit_.code
    except BaseException as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
