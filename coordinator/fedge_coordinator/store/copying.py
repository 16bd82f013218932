"""All rows, from one kind of database to the other. The tables are read off the databases, so none is forgotten."""

from sqlalchemy import Connection, Integer, MetaData, delete, func, insert, select

from fedge_coordinator.store import tables

_NOT_COPIED = ("alembic_version", tables.shared.name)
_ROWS_AT_ONCE = 500


def replace_rows(source: Connection, target: Connection) -> None:
    """Both are in a transaction, and at the same version. Tables that only one of them has are not fedge's."""
    theirs, ours = MetaData(), MetaData()
    theirs.reflect(source)
    ours.reflect(target)
    common = [table for table in ours.sorted_tables if table.name in theirs.tables and table.name not in _NOT_COPIED]
    for table in reversed(common):
        target.execute(delete(table))
    for table in common:
        rows = source.execute(select(theirs.tables[table.name]).execution_options(yield_per=_ROWS_AT_ONCE))
        for batch in rows.mappings().partitions():
            target.execute(insert(table), [dict(row) for row in batch])
        counter = table.autoincrement_column
        if target.dialect.name == "postgresql" and counter is not None and isinstance(counter.type, Integer):
            sequence = func.pg_get_serial_sequence(table.name, counter.name)
            target.execute(select(func.setval(sequence, func.coalesce(func.max(counter), 0) + 1, False)))
