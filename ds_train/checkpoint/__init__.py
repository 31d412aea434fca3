"""Our own checkpoint format, which any number of ranks can write and read, and resuming from it."""
