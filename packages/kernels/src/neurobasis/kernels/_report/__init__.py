"""HTML reports."""

MOST_FIGURES = 4
PEAK_ADVICE = "Onset trades against shape and scale, so compare responses by their peak time."
