"""Risk and noise estimates from the residuals of trial solves."""
