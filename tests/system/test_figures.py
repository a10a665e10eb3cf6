"""Figures and tables for a paper, through real pdflatex, and charts on a node that limits address space."""

import resource
import shlex
import shutil
import subprocess

import pytest

from orchestrator.report import paper
from orchestrator.report.paper import Number, PaperColumn
from tests.conftest import REPOSITORY
from tests.support.manual import blocks

PAGE = REPOSITORY / "docs/figures.md"
needs_latex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="needs texlive-latex-base, texlive-latex-recommended and poppler-utils",
)


def printed(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stdout[-2000:]
    return done.stdout


def compiled(folder, source):
    """The words of the PDF."""
    (folder / "paper.tex").write_text(source)
    log = printed(folder, "pdflatex", "-halt-on-error", "-no-shell-escape", "-interaction=nonstopmode", "paper.tex")
    assert "Overfull" not in log and "Warning" not in log
    return " ".join(printed(folder, "pdftotext", "-layout", "paper.pdf", "-").split())


@needs_latex
def test_the_manual_s_three_commands_give_a_figure_and_a_table_that_compile(machine):
    (machine.root / "examples").symlink_to(REPOSITORY / "examples")
    three, refined = (block.replace("\\\n", "").splitlines() for block in blocks(PAGE, "sh"))
    assert len(three) == 3
    for line in three:
        machine.cli(*shlex.split(line)[1:])
    figure = printed(machine.root, "pdftotext", "caps.pdf", "-")
    assert "Tesla P100" in figure and "Tesla V100" in figure and "Energy (J/execution)" in figure
    words = compiled(machine.root, blocks(PAGE, "latex")[0])
    for card in ("p100", "v100"):
        best = machine.json("best", f"dgemm-caps-{card}")
        assert f"GB {best['setting']['power_limit_w']:g} W {best['energy_j']:.1f} {best['time_s']:.3f}" in words
        assert f" {best['energy_saving_pct']:.1f} ± " in words

    for line in refined:
        machine.cli(*shlex.split(line)[1:])
    assert " 230 x 166 pts" in printed(machine.root, "pdfinfo", "caps.pdf")
    figure = printed(machine.root, "pdftotext", "caps.pdf", "-")
    assert "Simulated" in figure and "breaks a limit" in figure and "dgemm" not in figure
    assert "P100 baseline" in compiled(machine.root, blocks(PAGE, "latex")[0])


@needs_latex
def test_any_text_and_any_number_compile_and_stay_what_they_are(tmp_path):
    texts = [r"\input{/nowhere}", "[1cm] 50% & #1 $x^2$", '*a--b <c|d> ~"`', "Zürich 中\x00\nµs", "}{"]
    numbers = [Number(1.7e308, 1e308), Number(5e-324), Number(-0.5, 0.011), Number(0), None]
    (tmp_path / "t.tex").write_text(
        paper.tabular([PaperColumn("[a]", "%", texts), PaperColumn("b_c", "", numbers)], ["100%"])
    )
    words = compiled(tmp_path, r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{t}\end{document}")
    for text in (r"\input{/nowhere}", "[1cm] 50% & #1 $x^2$", "*a--b <c|d> ~", "U+4E2D", "}{", "1.70 ± 1.00", "100%"):
        assert text in words


def test_figures_and_reports_are_made_under_a_login_node_s_limit_on_address_space(machine):
    def limited():
        resource.setrlimit(resource.RLIMIT_AS, (4_000_000 * 1024,) * 2)

    machine.cli("run", "--simulate", "h100", "--builtin", "stream", "--clocks", "900,1200", "--gpus", "3")
    machine.cli("report", "stream", preexec_fn=limited)
    page = (machine.root / "report.html").read_text()
    assert page.count("<svg") > 5 and "<script" not in page and "nvidia-smi -i 3 -lgc" in page
    charts = ["--chart", "time-vs-graphics_mhz", "--chart", "power-vs-graphics_mhz"]
    for name, start in (("both.pdf", b"%PDF"), ("both.png", b"\x89PNG"), ("both.svg", b"<?xml")):
        machine.cli("plot", "stream", *charts, "-o", name, preexec_fn=limited)
        assert (machine.root / name).read_bytes().startswith(start)
