"""The simulation with both halves of a real cache connector. Only the copies of blocks are scripted."""
