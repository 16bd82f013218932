"""The built-in task `table`. Only task.py needs torch."""
