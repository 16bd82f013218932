"""The built-in task `streams`."""
