"""What has been deleted."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table("deleted", Column("id", Text, primary_key=True), Column("time", Double, nullable=False))
