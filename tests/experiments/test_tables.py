import csv
from io import StringIO

import pytest
from markdown_it import MarkdownIt

from torch_hbmap.experiments import tables

NAMES = ["T_V & $x$ | <b>", "[a](b) *c* `d` \\e &amp; ~~f~~", "α β ≤ ℓ₁", 'a, "b"', "中 😀"]


def create_row(method, status="converged"):
    scores = {"psnr": 30.0, "ssim": 0.9, "peak": 255.0, "lam": 1.0, "sigma": 1.0, "seconds": 1.0}
    return {"image": "a", "problem": "p", "method": method, "status": status, **scores}


@pytest.mark.parametrize("name", NAMES)
def test_markdown_renders_a_name_as_plain_text(name):
    text = tables.format_markdown([create_row(name)], "")
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    cells = [token.children for token in tokens if token.type == "inline"]
    assert [(token.type, token.content) for token in cells[8]] == [("text", name)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("T_V & $x$ | <b>", r"T\_V \& \$x\$ \textbar{} \textless{}b\textgreater{}"),
        ("α ≤ ℓ₁", r"\ensuremath{\alpha} \ensuremath{\leq} \ensuremath{\ell}\ensuremath{_1}"),
        ("\\input{x} 5%", r"{\textbackslash}input\{x\} 5\%"),
        ("[a]\n*b --c", "{[}a] {*}b -{}-c"),
        ("中", r"\ensuremath{\langle}\texttt{U+4E2D}\ensuremath{\rangle}"),
    ],
)
def test_latex_is_ascii_with_names_escaped(name, expected):
    text = tables.format_latex([create_row(name)], "Mean ± deviation")
    assert text.isascii()
    assert f"p & {expected} & 1 &" in text


def test_csv_keeps_names_and_neutralises_formulas():
    formulas = ["=1+1", " +1", "\t-a", "@a"]
    text = tables.format_csv([create_row(name) for name in (*NAMES, "a\nb", *formulas)])
    methods = [row["method"] for row in csv.DictReader(StringIO(text))]
    assert methods == [*NAMES, "a\nb", *(f"'{formula}" for formula in formulas)]


def test_summary_counts_each_failure_status():
    statuses = ("converged", "collapsed", "max_iter", "collapsed")
    rows = [create_row("good"), *(create_row("bad", status) for status in statuses)]
    header, _, good, bad = tables.format_markdown(rows, "").strip().splitlines()
    last_cells = [line.split("|")[-2].strip() for line in (header, good, bad)]
    assert last_cells == ["Not converged", "", r"2 collapsed, 1 max\_iter"]
