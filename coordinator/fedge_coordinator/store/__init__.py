"""Durable state: a database, and files for blobs too large for it."""
