"""Where images come from: downloads, archives, folders, and the cache of decoded images."""
