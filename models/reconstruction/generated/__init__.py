"""Small tabletop scenes with exact labels."""
