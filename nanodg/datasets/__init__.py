"""From folders, label files and downloads to one table of decoded images, and its split."""
