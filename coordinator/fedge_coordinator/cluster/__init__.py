"""Several coordinators on one PostgreSQL database and one S3 bucket. One leads, and the others stand by."""
