"""What each rank reports about its transfers, and how the reports are merged."""
