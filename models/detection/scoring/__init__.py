"""Turns a detector's predictions into labelled segments, and scores them by average precision and recall."""
