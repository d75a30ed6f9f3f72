"""Test whether one way of running a model is clearly better than another on the same images.

The mAP of a few dozen images hangs on its rare classes, where one box moves it more than a swap of
red and blue does. So each image's own AP is compared instead, which pairs the two ways.
"""

import numpy as np

FALSE_ALARMS = 0.01  # the chance that any of a run's rivals wins by luck
# With enough images any trifle is significant. A gain has to be this share of the mean AP too.
LEAST_GAIN = 0.05


def is_clearly_better(winner: np.ndarray, loser: np.ndarray, rivals: int) -> bool:
    """Whether `winner` beats `loser` by more than luck. Both hold each image's AP, or NaN.

    This is Wilcoxon's signed-rank test, with Bonferroni's bound for the number of `rivals`.
    """
    from scipy.stats import wilcoxon

    if np.nansum(winner) <= np.nansum(loser) * (1 + LEAST_GAIN):
        return False
    gains = np.nan_to_num(winner - loser)
    test = wilcoxon(gains[gains != 0], alternative="greater")
    return bool(test.pvalue < FALSE_ALARMS / rivals)
