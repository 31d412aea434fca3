"""Holds the detectors and their parts. Config keys and tensor names are the same as OpenTAD's."""
