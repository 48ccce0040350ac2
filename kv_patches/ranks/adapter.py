"""What the package wraps here, and in which order."""

ROWS = ()
