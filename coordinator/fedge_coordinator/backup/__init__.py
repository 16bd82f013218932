"""A coordinator in one tar file, and back."""

from fedge_coordinator.backup.making import back_up as back_up
from fedge_coordinator.backup.restoring import restore as restore
