"""Durable state: a database, and a folder for blobs too large for it."""
