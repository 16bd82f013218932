"""Reading a device's files, with no torch."""
