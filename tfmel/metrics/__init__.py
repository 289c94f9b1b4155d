"""AUC and other metrics, confidence intervals, calibration and thresholds."""
