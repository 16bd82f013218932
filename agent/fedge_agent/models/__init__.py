"""Promoted models on this device. `keeper` talks, a `follower` decides, a `trial` checks, and a `shelf` stores."""
