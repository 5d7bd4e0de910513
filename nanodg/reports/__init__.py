"""What one run prints and draws."""
