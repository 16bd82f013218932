"""Who may connect: the certificate authority, its members, and the coordinator's own certificate."""
