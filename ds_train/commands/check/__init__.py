"""`ds-train check` finds everything that would keep a job from starting."""
