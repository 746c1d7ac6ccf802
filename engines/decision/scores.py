"""Conversion between the detector's logits and the scores, from 0 to 1, that users see."""

import math

# Candidates up to this many logits below the threshold are still measured and filtered by size,
# so that the scores of passed and rejected sheets are comparable.
NEAR_MISS_LOGIT_MARGIN = 2.5
# score = sigmoid(logit / temperature). Above 1, the scores of obvious defects remain distinguishable.
SCORE_TEMPERATURE = 2.0


def convert_logit_to_score(logit: float) -> float:
    return round((1 + math.tanh(logit / SCORE_TEMPERATURE / 2)) / 2, 5)


def convert_score_to_logit(score: float) -> float:
    if 0 < score < 1:
        return math.log(score / (1 - score)) * SCORE_TEMPERATURE
    return (score - 0.5) * math.inf
