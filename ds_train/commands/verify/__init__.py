"""`ds-train verify` tests whether a task trains to the same weights when it is sharded and resumed."""
