"""`fedge job report`: one HTML page with no script, which fetches nothing."""
