"""`ds-train prepare` re-encodes a collection of videos so that training reads it quickly."""
