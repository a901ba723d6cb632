"""Coverage-guided fuzzing of a reader. Needs atheris.

python -m tools.fuzz_readers TARGET FOLDER [libFuzzer options, such as -max_total_time=600]

The targets are in `fuzz_targets.py`. Any exception but a ReprokitError is a fault, and so is passing the caps on
time or memory. The first input for each fault is printed as FAULT and kept in FOLDER, and fuzzing goes on.
"""

import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path
from random import Random

import atheris

_MEMORY_BYTES, _SECONDS = 3 << 30, 10
_INSTRUMENTED = [f"reprokit.{layer}" for layer in ("formats", "ir", "loops", "bundles", "dialects", "files")]


class Hang(BaseException):
    """Not an Exception, which a reader might catch."""


def _raise_hang(*_):
    raise Hang


def fuzz(name, folder, options):
    from reprokit.errors import ReprokitError, SetupError
    from tools.fuzz_targets import TARGETS

    target, corpus, faults = TARGETS[name], folder / "corpus", set()
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds(folder)):
        (corpus / f"seed-{number}").write_bytes(seed)

    def check(data):
        signal.setitimer(signal.ITIMER_PROF, _SECONDS)
        try:
            target.check(data, folder)
        except (Exception, Hang) as error:
            # A lack of memory is reported as a SetupError.
            if isinstance(error, ReprokitError) and not isinstance(error, SetupError):
                return
            ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "reprokit" in frame.filename]
            fault = f"{type(error).__name__}-{ours[-1].name if ours else 'check'}"
            if fault not in faults:
                faults.add(fault)
                (folder / f"fault-{fault}").write_bytes(data)
                print(f"FAULT {fault}\n{traceback.format_exc(limit=-4)}", flush=True)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def mutate(data, largest, seed):
        random = Random(seed)
        return (atheris.Mutate(data, largest) if random.random() < 0.15 else target.mutate(random, data))[:largest]

    signal.signal(signal.SIGPROF, _raise_hang)
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    defaults = ["-timeout=60", "-max_len=65536", "-len_control=0", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], str(corpus), *defaults, *options], check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # The dialects are imported on first use, which is while fuzzing.
    with atheris.instrument_imports(include=_INSTRUMENTED):
        fuzz(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
