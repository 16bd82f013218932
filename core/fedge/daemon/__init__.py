"""What both daemons need to run as services."""
