"""A check's report as JUnit XML: one test for whether the script trains, and one for each finding."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ampdoctor.model.report import Report, Verdict
from ampdoctor.report import outline
from ampdoctor.report.check_text import report_lines
from ampdoctor.report.findings import severity_of
from ampdoctor.report.styled import WIDEST, plain


def report_junit(report: Report, *, verbose: bool = False) -> str:
    suites = Element("testsuites", name="ampdoctor")
    suite = _add(suites, "testsuite", name=f"ampdoctor {report.job.target}")
    seconds = f"{sum(each.run.seconds for each in report.by_gpu or (report,)):.2f}"

    def case(name: str, place: outline.Place) -> Element:
        # GitLab shows only one of the tests that share a name.
        names = {each.get("name") for each in suite}
        unique = name if name not in names else f"{name} ({len(names)})"
        return _add(suite, "testcase", classname=report.job.target, name=unique, file=place.path, line=str(place.line))

    trains = case("trains", outline.main_place(report))
    trains.set("time", seconds)
    if doubts := outline.doubts(report):
        details = "\n".join([*doubts, outline.end_of_output(report)])
        _add(trains, "error", details, type="inconclusive", message=doubts[0])
    elif not report.trained and report.verdict is not Verdict.PASS:
        _add(trains, "failure", type="did-not-train", message=report.ending)
    _add(trains, "system-out", plain(report_lines(report, WIDEST, verbose=verbose)))

    for found in outline.every_finding(report):
        finding = found.finding
        test, text = case(finding.rule, outline.main_place(report, finding)), outline.finding_text(finding)
        if found.fails:
            _add(test, "failure", text, type=severity_of(finding).value, message=found.message)
        else:
            _add(test, "system-out", text)
    for ignored in report.ignored:
        test = case(ignored.finding.rule, outline.main_place(report, ignored.finding))
        _add(test, "skipped", message=f"ignored, as {ignored.reason}")
    for each in report.not_evaluated:
        _add(case(each.rule, outline.main_place(report)), "skipped", message=f"not checked: {each.reason}")

    kinds = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for element in (suites, suite):
        element.attrib.update({name: str(len(list(suite.iter(tag)))) for name, tag in kinds.items()}, time=seconds)
    indent(suites)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(suites, encoding="unicode")}\n'


def _add(parent: Element, tag: str, text: str = "", /, **attributes: str) -> Element:
    element = SubElement(parent, tag, {name: _legal(value) for name, value in attributes.items()})
    element.text = _legal(text)
    return element


def _legal(text: str) -> str:
    """ElementTree escapes markup, but passes on the characters that XML forbids."""
    return outline.inert_lines(text).replace("\ufffe", "\\ufffe").replace("\uffff", "\\uffff")
