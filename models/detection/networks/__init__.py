"""The detectors and their parts. Config keys and tensor names are OpenTAD's."""
