"""The daemon that runs on each device."""
