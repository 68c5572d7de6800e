"""From an account to conclusions: the rules, their ranking, the verdict and what is not known."""
