"""Blobs of any owner, each naming its file, and the settings that several coordinators share."""

from alembic import op
from sqlalchemy import Column, LargeBinary, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.alter_column("blobs", "job", new_column_name="owner")
    op.alter_column("blobs", "round", new_column_name="version")
    op.add_column("blobs", Column("file", Text))
    op.execute("UPDATE blobs SET file = owner || '/' || version || '-' || name WHERE data IS NULL")
    op.create_table("shared", Column("sealed", LargeBinary, nullable=False))
