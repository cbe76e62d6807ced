"""This package holds the web page that `serve` runs."""
