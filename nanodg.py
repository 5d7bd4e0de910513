"""Makes a clone importable as the package `nanodg`, exactly as an installed copy is."""

from pathlib import Path
from typing import TYPE_CHECKING

__path__ = [str(Path(__file__).parent)]

if TYPE_CHECKING:  # type checkers do not follow __path__
    import _adversaries as _adversaries
    import _augment as _augment
    import _catalogue as _catalogue
    import _console as _console
    import _devices as _devices
    import _digits as _digits
    import _domains as _domains
    import _download as _download
    import _figures as _figures
    import _images as _images
    import _ledger as _ledger
    import _plots as _plots
    import _published as _published
    import _report as _report
    import _state as _state
    import _store as _store
    import _tables as _tables
    import _weights as _weights
    import adaptation as adaptation
    import analyze as analyze
    import baselines as baselines
    import ciddg as ciddg
    import conditional as conditional
    import data as data
    import evaluate as evaluate
    import film as film
    import networks as networks
    import predict as predict
    import runner as runner
    import settings as settings
    import shallow as shallow
    import sources as sources
    import sweep as sweep
