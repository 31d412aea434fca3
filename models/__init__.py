"""The model families. The registry imports each folder here, as it would a user's own module."""
