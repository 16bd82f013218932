"""The subcommands, by topic. They import heavy modules where used, so that `fedge --help` is quick."""
