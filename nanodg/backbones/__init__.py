"""The feature networks, and their pretrained weights."""
