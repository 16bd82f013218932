"""What a backup holds."""

from fedge.worker.policy import APPROVED_FOLDER
from fedge_coordinator import config
from fedge_coordinator.installation import ADMIN_PROFILE
from fedge_coordinator.store import sqlite
from fedge_coordinator.trust import authority

# In the order in which a restore puts them in place. Without the last, no coordinator starts.
PARTS = ("blobs", APPROVED_FOLDER, ADMIN_PROFILE, config.FILE_NAME, sqlite.FILE_NAME, authority.FILE_NAME)
