"""Which key each member uses, and which agents have been deleted."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("members", Column("key_in_use", Text))
    op.add_column("members", Column("deleted", Double))
