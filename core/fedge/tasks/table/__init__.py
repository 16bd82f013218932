"""The built-in task `table`, as a network. `fedge.data.tables` reads its rows."""
