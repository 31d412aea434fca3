"""Holds the layers, metrics and file handling that several model families share."""
