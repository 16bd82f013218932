"""What a task does by default. These modules import torch, so only workers load them."""
