"""Promoted models, and what each device holds."""

from alembic import op
from sqlalchemy import Column, Double, Integer, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "versions",
        Column("name", Text, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("id", Text, nullable=False, unique=True),
        Column("state", Text, nullable=False),
        Column("reason", Text, nullable=False),
        Column("promoted", Double, nullable=False),
        Column("promoted_by", Text, nullable=False),
        Column("terms", Text, nullable=False),
        Column("contents", Text, nullable=False),
        Column("canaries", Text, nullable=False),
    )
    op.create_table("holdings", Column("member", Text, primary_key=True), Column("models", Text, nullable=False))
