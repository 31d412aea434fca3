"""Reads single recordings: video files, folders of numbered frames, and HDF5 arrays."""
