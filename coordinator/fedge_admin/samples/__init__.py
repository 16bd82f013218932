"""Sample data for `fedge new`: each template has a module of its name, with `write_sample(folder)`."""
