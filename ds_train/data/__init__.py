"""Finds, indexes and reads recordings, orders their samples, and loads those in batches.

A recording is a video file, a folder of numbered pictures, or an HDF5 file of frames.
"""

from ds_train.data.reading import probe, read_frames

__all__ = ["probe", "read_frames"]
