"""Models and updates as bytes: NumPy only, with no torch and no network."""
