"""Users' own images: folders, label files, masks, deep images, near-duplicates, their split and their intervals."""
