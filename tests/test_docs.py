import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
PAGES = {
    page.name: blocks
    for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := BLOCK.findall(page.read_text("utf-8")))
}
_, CACHE_SETUP = PAGES["scipy.md"].pop(0)
CI = "".join(path.read_text("utf-8") for path in ROOT.glob(".ci/*"))


@pytest.mark.parametrize("page", PAGES)
def test_every_block_runs_without_a_warning(page, scratch, capsys):
    """Python runs here, a text block is what the block before it prints, and CI itself runs shell commands."""
    variables = {}
    for language, code in PAGES[page]:
        printed = capsys.readouterr().out
        if language == "python":
            exec(compile(code, page, "exec"), variables)
        elif language == "text":
            assert printed == code
        else:
            assert language == "sh"
            for line in code.splitlines():
                assert re.search(rf"^{re.escape(line.partition('#')[0].strip())}( --quiet)?$", CI, re.MULTILINE)


def test_the_persistent_cache_stores_a_solver(tmp_path, python):
    """In its own process, since the setting is global."""
    solve = "import jaxopt_lite as jl; jl.root(lambda x: x - 1, bracket=(0, 3))"
    python("-c", f"import os; os.chdir({str(tmp_path)!r})\n{CACHE_SETUP}{solve}")
    assert list(tmp_path.glob("jax-cache/jit_run_slice*"))
