"""Sample order, loaders, video reading and clip data sets."""

from ds_train.data.reading import probe, read_frames

__all__ = ["probe", "read_frames"]
