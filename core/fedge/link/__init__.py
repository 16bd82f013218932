"""Identities, channels and resumable transfers."""
