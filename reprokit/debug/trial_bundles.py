"""A failing trial as a bundle of its own."""

from dataclasses import replace

from reprokit.bundles.bundle import Bundle, Feed
from reprokit.debug.examples import without_positions
from reprokit.debug.oracle import Oracle, Trial
from reprokit.privacy import anonymous_text
from reprokit.runtimes.environment import describe_environment
from reprokit.runtimes.spec import BackendSpec
from reprokit.runtimes.workers import Lost


def bundle_of(trial: Trial, original: Bundle, oracle: Oracle) -> Bundle:
    """The trial's program, inputs and expected outputs, under the title, notes and tags of `original`."""
    program = without_positions(trial.example.program)
    tolerances = {output: given for output, given in oracle.policy.outputs.items() if output in program.output_names}
    return Bundle(
        program,
        [Feed(trial.example.inputs, [trial.expected] if trial.expected else [])],
        policy=replace(oracle.policy, outputs=tolerances),
        seed=original.seed,
        title=original.title,
        notes=original.notes,
        tags=original.tags,
        environment=describe_environment(),
        functions=original.functions if program.env_functions() else {},
    )


def runtime_environment(oracle: Oracle) -> dict[str, str]:
    """Asking a runtime for its version loads it, which must happen in a worker."""
    environment = oracle.workers.call(BackendSpec.environment, oracle.runtime)
    return describe_environment() if isinstance(environment, Lost) else environment


def failure_bundle(
    trial: Trial, original: Bundle, oracle: Oracle, environment: dict[str, str], is_known: bool
) -> Bundle:
    """`bundle_of`, with what the oracle's runtime did. `is_known` marks that as a known failure."""
    assert trial.finding is not None
    bundle, runtime = bundle_of(trial, original, oracle), oracle.runtime
    name, message = runtime.recorded_name, anonymous_text(trial.outcome.message, bundle.program)
    bundle.feeds[0].observed = [replace(trial.outcome, source=name, message=message)]
    bundle.failures = {name: anonymous_text(trial.finding.signature, bundle.program)}
    bundle.runtime_options = {name: runtime.recorded_options} if runtime.recorded_options else {}
    bundle.environment = environment
    if is_known:
        bundle.mark_known_failure(name)
    return bundle
