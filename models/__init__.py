"""Holds the model families, one in each folder. The registry imports them as it would a user's module."""
