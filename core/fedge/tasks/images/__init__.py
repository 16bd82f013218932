"""Image classification from class folders."""
