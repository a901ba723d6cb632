"""JSON, as `schemas/report.schema.json` describes it, and JUnit XML."""

from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from reprokit.formats.text import printable
from reprokit.replaying.suite import Report
from reprokit.reports.lines import finding_details, result_details, status_word

_JUNIT_TAGS = {"differs": "failure", "fixed": "failure", "known-failure": "skipped"}


def as_document(report: Report) -> dict[str, Any]:
    results = [asdict(result) for result in report.results]
    for difference in (difference for result in results for difference in result["differences"]):
        del difference["heat_map"], difference["histogram"]
    document = {"format": "reprokit-report", "version": 1, "exit_status": report.exit_status, "counts": report.counts}
    return document | {"not_run": report.not_run, "results": results}


def as_junit(report: Report) -> bytes:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="reprokit", tests=str(len(report.results)))
    for result in report.results:
        names = {"classname": printable(result.backend), "name": printable(result.bundle)}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
        details = "\n".join(result_details(result))
        if result.status != "passed":
            gist = "; ".join(finding_details(result.message, result.differences[:1]))
            message = printable(f"{status_word(result.status)}: {gist}")
            tag = _JUNIT_TAGS.get(result.status, "error")
            ElementTree.SubElement(case, tag, type=result.status, message=message).text = details
        elif details:
            ElementTree.SubElement(case, "system-out").text = details
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
