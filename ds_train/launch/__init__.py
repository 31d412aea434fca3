"""Starts the ranks of a job, on one machine or on several, and starts them again after a crash."""
