"""The tables as they are today. A change here needs a migration in migrations/versions.

In PostgreSQL an Integer has 32 bits, and there are no implicit casts.
"""

from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()

# Agents and people. A name is unique among those not revoked.
members = Table(
    "members",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False, index=True),
    Column("role", Text, nullable=False),
    Column("joined", Double, nullable=False),
    Column("revoked", Double),
    # The token and key that it joined with, by which a repeated join is known.
    Column("join_proof", Text),
    # Of the newest certificate that has been used. That one has `key_in_use`, and all others up to it are superseded.
    Column("oldest_generation", Integer, nullable=False),
    Column("expires", Double, nullable=False),
    Column("root", Text, nullable=False),
    Column("online", Boolean, nullable=False),
    Column("last_seen", Double),
    Column("about", Text, nullable=False),
    Column("key_in_use", Text),
    # A deleted agent is revoked too. Its row stays, or its certificate would let it back in.
    Column("deleted", Double),
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", Text, primary_key=True),
    Column("secret_hash", Text, nullable=False, unique=True),
    Column("role", Text, nullable=False),
    Column("uses_left", Integer, nullable=False),
    Column("created", Double, nullable=False),
    Column("created_by", Text, nullable=False),
    Column("expires", Double, nullable=False),
    Column("revoked", Double),
)

audit = Table(
    "audit",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("time", Double, nullable=False),
    Column("who", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("detail", Text, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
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

rounds = Table(
    "rounds",
    metadata,
    Column("job", Text, primary_key=True),
    Column("round", Integer, primary_key=True),
    Column("committed", Double, nullable=False),
    Column("record", Text, nullable=False),
    Column("memo", Text, nullable=False),
)

# Each has either `data` or a `file`. A job's are owned by its id, and their versions are its rounds.
blobs = Table(
    "blobs",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("digest", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("data", LargeBinary),
    Column("file", Text),
)

# Promoted models. `terms`, `contents` and `canaries` are JSON.
versions = Table(
    "versions",
    metadata,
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

# What each agent last reported of its models, as JSON.
holdings = Table("holdings", metadata, Column("member", Text, primary_key=True), Column("models", Text, nullable=False))

# The ids of deleted jobs and versions, and deleted models as owners of blobs.
deleted = Table("deleted", metadata, Column("id", Text, primary_key=True), Column("time", Double, nullable=False))

# In a cluster, one row: the authority's key and the common settings, encrypted. It is no part of a backup.
shared = Table("shared", metadata, Column("sealed", LargeBinary, nullable=False))

logs = Table(
    "logs",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("job", Text, nullable=False, index=True),
    Column("time", Double, nullable=False),
    Column("source", Text, nullable=False),
    Column("text", Text, nullable=False),
)

# One for each job with differential privacy, and one, as JOB+SUFFIX, for any of its rounds that a restore undid.
spending = Table(
    "spending",
    metadata,
    Column("job", Text, primary_key=True),
    Column("account", Text, nullable=False, index=True),
    Column("noise", Double),
    Column("sampling", Double),
    Column("rounds", Integer, nullable=False),
)
