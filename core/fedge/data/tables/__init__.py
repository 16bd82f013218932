"""Tables: from text, Parquet and the like to columns, and from pooled facts to a model's inputs."""
