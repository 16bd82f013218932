"""The `fedge` command."""
