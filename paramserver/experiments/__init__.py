"""From one run to an answer: several trainings in one job, comparisons and searches."""
