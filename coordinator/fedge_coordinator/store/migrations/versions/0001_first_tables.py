"""The first tables."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "members",
        Column("id", Text, primary_key=True),
        Column("name", Text, nullable=False, index=True),
        Column("role", Text, nullable=False),
        Column("joined", Double, nullable=False),
        Column("revoked", Double),
        Column("join_proof", Text),
        Column("oldest_generation", Integer, nullable=False),
        Column("expires", Double, nullable=False),
        Column("root", Text, nullable=False),
        Column("online", Boolean, nullable=False),
        Column("last_seen", Double),
        Column("about", Text, nullable=False),
    )
    op.create_table(
        "tokens",
        Column("id", Text, primary_key=True),
        Column("secret_hash", Text, nullable=False, unique=True),
        Column("role", Text, nullable=False),
        Column("uses_left", Integer, nullable=False),
        Column("created", Double, nullable=False),
        Column("created_by", Text, nullable=False),
        Column("expires", Double, nullable=False),
        Column("revoked", Double),
    )
    op.create_table(
        "audit",
        Column("id", Integer, primary_key=True),
        Column("time", Double, nullable=False),
        Column("who", Text, nullable=False),
        Column("action", Text, nullable=False),
        Column("target", Text, nullable=False),
        Column("detail", Text, nullable=False),
    )
    op.create_table(
        "jobs",
        Column("number", Integer, primary_key=True),
        Column("id", Text, nullable=False, unique=True),
        Column("name", Text, nullable=False, index=True),
        Column("settings", Text, nullable=False),
        Column("hash", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("reason", Text, nullable=False),
        Column("submitted", Double, nullable=False),
        Column("submitted_by", Text, nullable=False),
    )
    op.create_table(
        "rounds",
        Column("job", Text, primary_key=True),
        Column("round", Integer, primary_key=True),
        Column("committed", Double, nullable=False),
        Column("record", Text, nullable=False),
        Column("memo", Text, nullable=False),
    )
    op.create_table(
        "blobs",
        Column("job", Text, primary_key=True),
        Column("round", Integer, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("digest", Text, nullable=False),
        Column("size", BigInteger, nullable=False),
        Column("data", LargeBinary),
    )
    op.create_table(
        "logs",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("job", Text, nullable=False, index=True),
        Column("time", Double, nullable=False),
        Column("source", Text, nullable=False),
        Column("text", Text, nullable=False),
    )
