"""What a job does and when a round closes, with no network, database or clock."""
