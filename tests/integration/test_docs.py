"""Runs the Python in each page of the manual. A block that says "cuda" needs a GPU."""

import re

import pytest
from support import processes

from torch_tvm_ops.compiler import assemble
from torch_tvm_ops.compiler.ir import printer

PAGES = [processes.ROOT / "README.md", *sorted((processes.ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples(page, device, tmp_path):
    code = "\n".join(block for block in blocks(page) if device == "cuda" or 'device="cuda"' not in block)
    for module in ("cutlass", "triton", "liger_kernel"):
        if re.search(rf"^(import|from) {module}", code, re.MULTILINE):
            pytest.importorskip(module)
    # The README also shows that a new Python will do.
    run = processes.run if page.name == "README.md" else processes.run_preloaded
    assert run(f"import os\nos.chdir({str(tmp_path)!r})\n{code}\nprint('done')", tmp_path).endswith("done")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
        ], anchor


def test_the_demo(tmp_path, has_gpu):
    code = """
    from examples import demo
    demo.ORDINARY = {"GELU": demo.ORDINARY["GELU"]}  # Inductor takes seconds for each.
    demo.main()
    """
    output = processes.run_preloaded(code, tmp_path)
    assert f"on {'cuda' if has_gpu else 'cpu'}" in output and "per call" in output
    assert ("Inductor" in output) != has_gpu


def test_the_walkthrough_shows_what_the_compiler_makes(monkeypatch):
    page, seen, inline = processes.ROOT / "docs/walkthrough.md", [], assemble.inline

    def watched(graph, *options):
        stored = inline(graph, *options)
        seen.extend([printer.text(graph), printer.text(stored.definitions)])
        return stored

    monkeypatch.setattr(assemble, "inline", watched)
    exec(blocks(page)[0].replace("main", "not_in_the_cache"), names := {"__name__": __name__})
    assert len(seen) == 2 and all(f"```text\n{text}\n```" in page.read_text() for text in seen)
    quoted = re.findall(r"^```c(?:uda)?\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    lines = [line.strip() for block in quoted for line in block.splitlines() if "..." not in line]
    assert lines and [line for line in lines if line not in names["build"].source] == []


def test_the_explanation_in_the_docs_is_the_real_one(capsys):
    page = processes.ROOT / "docs/debugging.md"
    exec(blocks(page)[0], {"__name__": __name__})
    lines = [line for line in capsys.readouterr().out.splitlines() if "registers" not in line]
    assert len(lines) > 20 and [line for line in lines if line not in page.read_text()] == []
