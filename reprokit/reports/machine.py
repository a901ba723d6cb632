"""A replay's results as JSON, which `schemas/report.schema.json` describes, and as JUnit XML."""

from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from reprokit.judging.differences import ONLY_FOR_PLOTS
from reprokit.judging.statuses import DIFFERS, FIXED, KNOWN_FAILURE, PASSED, UNCHANGED
from reprokit.replaying.suite import Report
from reprokit.reports.results import finding_details, result_details, status_word
from reprokit.reports.text import one_line, strict_json

_JUNIT_TAGS = {DIFFERS: "failure", FIXED: "failure", KNOWN_FAILURE: "skipped"}


def _without_plots(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if name not in ONLY_FOR_PLOTS}


def as_document(report: Report) -> dict[str, Any]:
    results = [strict_json(asdict(result, dict_factory=_without_plots)) for result in report.results]
    document = {"format": "reprokit-report", "version": 1, "exit_status": report.exit_status, "counts": report.counts}
    return document | {"not_run": report.not_run, "results": results}


def as_junit(report: Report) -> bytes:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="reprokit", tests=str(len(report.results)))
    for result in report.results:
        names = {"classname": one_line(result.backend), "name": one_line(result.bundle)}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
        details = "\n".join(result_details(result))
        if result.status not in (PASSED, UNCHANGED):
            gist = "; ".join(finding_details(result.message.partition("\n")[0], result.differences[:1]))
            message = f"{status_word(result.status)}: {gist}"
            tag = _JUNIT_TAGS.get(result.status, "error")
            ElementTree.SubElement(case, tag, type=result.status, message=message).text = details
        elif details:
            label = f"{UNCHANGED}: " * (result.status == UNCHANGED)
            ElementTree.SubElement(case, "system-out").text = label + details
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
