"""The version of nanoDG's own training code, which stands for that code in a run's name.

After an edit to the package, run `python tests/test_version.py`. It trains a few tiny runs, and rewrites this file.
Raise NUMBER yourself if the edit changes results that those runs do not show.
"""

NUMBER = 3  # it rises whenever the same settings and data give another result
FILES = "e40002c0"  # a hash of the package's code, without comments, when NUMBER was last confirmed
