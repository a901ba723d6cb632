"""The public functions that span layers, and those that the command line shares with them."""

from reprokit.api.loading import is_bundle, load, load_with_bundle
from reprokit.api.recording import record, record_on_failure
from reprokit.api.replaying import replay
from reprokit.api.running import gather_feeds, run
from reprokit.api.saving import save

__all__ = [
    "gather_feeds",
    "is_bundle",
    "load",
    "load_with_bundle",
    "record",
    "record_on_failure",
    "replay",
    "run",
    "save",
]
