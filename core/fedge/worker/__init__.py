"""The child process that runs a task (`main`), and the daemon's handle on it (`process`)."""
