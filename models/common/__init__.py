"""Parts that belong to no one family."""
