"""The one primitive under every method: an Ask says what the work is, who is to do it, and what is wanted back."""
