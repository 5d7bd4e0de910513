"""A run folder: its name, writing it, opening it, and finding its method."""
