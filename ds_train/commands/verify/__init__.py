"""`ds-train verify`: whether a task trains to the same weights when it is sharded and resumed."""
