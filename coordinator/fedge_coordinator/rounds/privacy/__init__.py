"""The coordinator's half of `[privacy]`: wrappers around the exchanges of a plan, and what they cost."""
