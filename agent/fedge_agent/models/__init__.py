"""Promoted models on this device. `keeper` talks, a `reconciler` decides, a `trial` checks, and a `shelf` stores."""
