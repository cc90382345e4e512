"""The tables of `hbmap compare`. User-supplied names are escaped in each format."""

import csv
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence
from io import StringIO

from pylatexenc.latexencode import (  # type: ignore[import-untyped]
    RULE_DICT,
    UnicodeToLatexConversionRule,
    UnicodeToLatexEncoder,
)

from torch_hbmap.core.results import Status
from torch_hbmap.experiments.reports import ScoreRow

CSV_COLUMNS = ("image", "problem", "method", "psnr", "ssim", "lam", "sigma", "seconds", "status")
_SUMMARY_HEADER = ("Problem", "Method", "Images", "PSNR (dB)", "SSIM", "λ", "Seconds")
_FORMULA_PREFIXES = ("=", "+", "-", "@")
#: These take precedence over pylatexenc, which leaves `|`, `[` and `*` unescaped. The last two
#: would be parsed as arguments of the preceding `\\`.
_LATEX_REPLACEMENTS = {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "[": "{[}",
    "*": "{*}",
}
_LATEX_ENCODER = UnicodeToLatexEncoder(
    conversion_rules=[
        UnicodeToLatexConversionRule(
            RULE_DICT, {ord(k): v for k, v in _LATEX_REPLACEMENTS.items()}
        ),
        "defaults",
    ],
    unknown_char_policy="unihex",
    unknown_char_warning=False,
)


def format_csv(rows: Sequence[ScoreRow]) -> str:
    """Return one line for each image, problem and method."""
    buffer = StringIO(newline="")
    writer = csv.DictWriter(buffer, CSV_COLUMNS, extrasaction="ignore")
    writer.writeheader()
    writer.writerows({key: _escape_csv(value) for key, value in row.items()} for row in rows)
    return buffer.getvalue()


def format_markdown(rows: Sequence[ScoreRow], caption: str) -> str:
    """Return the mean and the standard deviation over the images."""
    table = _summarize_rows(rows)
    header, *body = (f"| {' | '.join(map(_escape_markdown, line))} |" for line in table)
    return "\n".join([header, "|---" * len(table[0]) + "|", *body, "", caption, ""])


def format_latex(rows: Sequence[ScoreRow], caption: str) -> str:
    """Return the summary as a LaTeX table in ASCII."""
    table = _summarize_rows(rows)
    header, *body = (" & ".join(map(_escape_latex, line)) + r" \\" for line in table)
    alignment = "llrrrrrl"[: len(table[0])]
    lines = [
        r"\begin{table}",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\hline", header, r"\hline", *body, r"\hline"),
        r"\end{tabular}",
        rf"\caption{{{_escape_latex(caption)}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _escape_csv(value: object) -> object:
    """Prefix text that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return value


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_|<>\[\]&$~])", r"\\\1", _replace_control_characters(text))


def _escape_latex(text: str) -> str:
    latex: str = _LATEX_ENCODER.unicode_to_latex(_replace_control_characters(text))
    return re.sub(r"-(?=-)", "-{}", latex)  # `--` is the ligature for a dash


def _replace_control_characters(text: str) -> str:
    return "".join(" " if unicodedata.category(c) in ("Cc", "Zl", "Zp") else c for c in text)


def _summarize_rows(rows: Sequence[ScoreRow]) -> list[list[str]]:
    """Return the header and a line for each problem and method.

    If any solve did not converge, a last column counts those solves by status.
    """
    groups: dict[tuple[str, str], list[ScoreRow]] = {}
    for row in rows:
        groups.setdefault((row["problem"], row["method"]), []).append(row)
    lines = []
    for names, group in groups.items():
        counts = Counter(r["status"] for r in group if r["status"] not in (None, Status.CONVERGED))
        lines.append(
            [
                *names,
                str(len(group)),
                _format_statistics([row["psnr"] for row in group], ".2f"),
                _format_statistics([row["ssim"] for row in group], ".3f"),
                _format_statistics([row["lam"] for row in group], ".3g"),
                _format_statistics([row["seconds"] for row in group], ".2f"),
                ", ".join(f"{count} {status}" for status, count in counts.items()),
            ]
        )
    if any(line[-1] for line in lines):
        return [[*_SUMMARY_HEADER, "Not converged"], *lines]
    return [list(_SUMMARY_HEADER), *(line[:-1] for line in lines)]


def _format_statistics(values: Sequence[float | None], format_spec: str) -> str:
    numbers = [value for value in values if value is not None]
    if len(numbers) < len(values):
        return "–"
    mean = format(statistics.fmean(numbers), format_spec)
    return mean if len(numbers) == 1 else f"{mean} ± {statistics.stdev(numbers):{format_spec}}"
