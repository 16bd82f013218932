"""The coordinator: rounds, certificate authority, store and services."""
