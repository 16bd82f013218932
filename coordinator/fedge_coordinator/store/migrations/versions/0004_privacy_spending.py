"""What differential privacy has cost."""

from alembic import op
from sqlalchemy import Column, Double, Integer, Text

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "spending",
        Column("job", Text, primary_key=True),
        Column("account", Text, nullable=False, index=True),
        Column("noise", Double),
        Column("sampling", Double),
        Column("rounds", Integer, nullable=False),
    )
