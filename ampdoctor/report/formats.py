"""The formats of a check's report, by name."""

import json
from collections.abc import Callable

from ampdoctor.model.report import Report
from ampdoctor.report.check_json import report_json
from ampdoctor.report.check_text import report_lines
from ampdoctor.report.github import report_github
from ampdoctor.report.html.page import report_html
from ampdoctor.report.junit import report_junit
from ampdoctor.report.markdown import report_markdown
from ampdoctor.report.sarif import report_sarif
from ampdoctor.report.styled import WIDEST, plain

FORMATS: dict[str, Callable[[Report, bool], str]] = {
    "text": lambda report, verbose: plain(report_lines(report, WIDEST, verbose=verbose)),
    "json": lambda report, verbose: json.dumps(report_json(report, verbose=verbose), indent=2) + "\n",
    "github": lambda report, verbose: report_github(report, verbose=verbose),
    "sarif": lambda report, verbose: report_sarif(report),
    "junit": lambda report, verbose: report_junit(report, verbose=verbose),
    "markdown": lambda report, verbose: report_markdown(report, verbose=verbose),
    "html": lambda report, verbose: report_html(report),
}
"""Each takes the report, and whether to be verbose."""

SUFFIXES = {".json": "json", ".sarif": "sarif", ".xml": "junit", ".md": "markdown", ".html": "html", ".htm": "html"}
