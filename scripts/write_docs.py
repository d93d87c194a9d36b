"""Write the pages that come from the code: `make docs`."""

import textwrap
from pathlib import Path

from recpatch.patches._record import NEWEST, Patch
from recpatch.patches._registry import catalogue

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- Written by `make docs`. Change the code, not this page. -->"


def paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def patches_page() -> str:
    lines = [
        NOTICE,
        "# Patches",
        "",
        paragraph(
            "[Existing pipelines](library.md) says how to skip and enable them. The tests run each "
            "example on the pinned TorchRec. Unless it says otherwise, row r of a table holds r."
        ),
        "",
        "| Patch | Default | Example | Stock | Right |",
        "|---|---|---|---|---|",
    ]
    for name, patch in catalogue().items():
        default = "opt-in" if patch.opt_in else "on"
        cells = [f"[`{name}`](#{name})", default, patch.example, patch.stock, patch.right]
        lines.append(f"| {' | '.join(cells)} |")
    for name, patch in catalogue().items():
        lines += [
            "",
            f"## {name}",
            "",
            paragraph(patch.fault),
            "",
            paragraph(f"**Fix.** {patch.fix}"),
        ]
        lines += ["", paragraph(scope(patch))]
    return "\n".join(lines) + "\n"


def scope(patch: Patch) -> str:
    last = (patch.fixed_in[0], patch.fixed_in[1] - 1) if patch.fixed_in else NEWEST
    versions = " to ".join(".".join(map(str, release)) for release in (patch.since, last))
    targets = ", ".join(f"`{hook.target.partition(':')[2]}`" for hook in patch.hooks)
    opt_in = f"Opt-in, because {patch.opt_in}. " if patch.opt_in else ""
    requires = f" Needs `{patch.requires}`." if patch.requires else ""
    return f"{opt_in}For TorchRec {versions}. Wraps {targets}.{requires}"


PAGES = {"patches.md": patches_page}

if __name__ == "__main__":
    for file, write in PAGES.items():
        (DOCS / file).write_text(write())
