"""Whether one way of running a model is clearly better than another on the same images."""

import numpy as np

from harness.scoring.precision import mean_precisions
from harness.scoring.scorecard import Scorecard

FALSE_ALARMS = 0.01  # the chance that any of a run's rivals wins by luck
# With enough images any trifle is significant. A gain has to be this share of the mAP too.
LEAST_GAIN = 0.05


def is_clearly_better(winner: Scorecard, loser: Scorecard, rivals: int) -> bool:
    """By Wilcoxon's paired test on the images' own APs, with Bonferroni's bound for `rivals`."""
    from scipy.stats import wilcoxon

    _, winners_map = mean_precisions(winner.curves)
    _, losers_map = mean_precisions(loser.curves)
    if winners_map <= losers_map * (1 + LEAST_GAIN):
        return False
    gains = np.nan_to_num(winner.by_image - loser.by_image)
    gains = gains[gains != 0]
    if not len(gains):
        return False
    return bool(wilcoxon(gains, alternative="greater").pvalue < FALSE_ALARMS / rivals)
