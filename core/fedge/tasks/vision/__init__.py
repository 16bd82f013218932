"""What the tasks `images` and `reid` share."""
