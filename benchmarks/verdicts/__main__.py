"""How often the default verdict is wrong, beside a fixed tolerance.

    python -m tools.make_real_models FOLDER
    python -m benchmarks.verdicts --models FOLDER

Without `--models`, only the small programs are run. The healthy models need the `openvino` extra.
"""

import argparse
from pathlib import Path

from benchmarks.timing import print_header, print_row
from benchmarks.verdicts import real_models, small_programs

_PARTS = ("cases", "generated", "healthy", "planted")


def _survey(title, cases):
    notable = []
    counts = small_programs.survey(cases, lambda name, what: notable.append(f"- {name}: {what}"))
    print_header(title, "Programs", "Measured allowance", "Fixed tolerance")
    print_row("Passed; of those, false alarms", counts["passed"], "", counts["false alarms, fixed"])
    for what in ("undefined", "overflow", "wrong"):
        print_row(f"Differ, and `locate` says {what}", counts[what], "", "")
    for tampering in small_programs.TAMPERINGS:
        missed = (counts[f"{tampering}, missed{side}"] for side in ("", ", fixed"))
        print_row(f"Outputs {tampering}; of those, missed", counts[tampering], *missed)
    print(
        f"\nOne verdict took {counts['milliseconds'] / max(counts['programs'], 1):.0f} ms, with both runs.",
        *notable,
        sep="\n",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=Path, help="the folder that tools.make_real_models filled")
    parser.add_argument("--names", nargs="+", default=real_models.MODELS)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--faults", nargs="+", help="only these kinds of planted fault")
    parser.add_argument("--count", type=int, default=2000, help="generated programs")
    settings = parser.parse_args()
    if "cases" in settings.parts:
        _survey("ONNX's node cases", small_programs.node_cases())
    if "generated" in settings.parts:
        _survey("Generated programs", small_programs.generated(settings.count))
    if settings.models and "healthy" in settings.parts:
        real_models.healthy_runtimes(settings.models.resolve(), settings.names)
    if settings.models and "planted" in settings.parts:
        real_models.planted_faults(settings.models.resolve(), settings.names, settings.faults)


main()
