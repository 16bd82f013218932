"""The tasks that come with fedge. `fedge.settings.built_in` lists them."""
