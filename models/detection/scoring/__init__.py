"""From the points of a detector to named segments in seconds, and from those to mAP."""
