"""Fashion-MNIST in both of Flower's runtimes, for slow_link.py."""
