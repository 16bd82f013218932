"""Boosted trees over a table. Sites send sums of whole numbers, the coordinator picks splits, and none needs torch.

The coordinator's half starts in boosting.py, and the worker's in runner.py.
"""
