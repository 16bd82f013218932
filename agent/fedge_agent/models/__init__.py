"""Promoted models on this device. `sync` talks, a `reconciler` decides, a `trial` checks, and a `shelf` stores."""
