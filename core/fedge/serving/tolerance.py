"""When one model's score is too far below another's. Daemons use this too."""


def is_within(score: float, before: float, lower_is_better: bool, tolerance: float) -> bool:
    """0.01 allows one point of accuracy, or 1% more of an error, which has no natural scale."""
    if lower_is_better:
        allowed, lost = tolerance * abs(before), score - before
    else:
        allowed, lost = tolerance * max(1, abs(before)), before - score
    # The same predictions, summed in another order, are not a worse model.
    return lost <= allowed + 1e-6 * abs(before)
