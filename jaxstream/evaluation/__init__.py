"""Predicts whole data sets and scores the predictions. Only predicting imports JAX."""
