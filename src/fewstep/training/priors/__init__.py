"""Fitting the Gaussian process's prior to groups of rows, by their likelihood and with cross-validation."""
