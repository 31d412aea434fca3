"""Turns a detector's predictions into labelled segments in seconds, and scores those by mAP and recall."""
