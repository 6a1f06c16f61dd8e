"""Rewrite the list in docs/limits.md of what runs eagerly, from the table in ir/reasons.py."""

from pathlib import Path

from sferic.ir.reasons import Category, Reason

PAGE = Path(__file__).parents[1] / "docs" / "limits.md"
HEADING = "## Every reason for giving up\n"


def section():
    lines = [HEADING, "These are the sentences of Sferic's warnings and errors, with … for a detail."]
    for category in Category:
        lines += ["", f"### {category.value}", "", "| Reason | What to do |", "| --- | --- |"]
        rows = (reason for reason in Reason if reason.category is category)
        lines += [f"| {row.sentence.replace('{}', '…')} | {row.hint} |" for row in rows]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    before = PAGE.read_text(encoding="utf-8").partition(HEADING)[0]
    PAGE.write_text(before + section(), encoding="utf-8")
