"""Comparing many runs: a sweep's workers, grouping, selection, tables, LaTeX and the verdict."""
