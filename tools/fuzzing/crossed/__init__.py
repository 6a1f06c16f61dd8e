"""Programs that cross features. To add a feature, add rows to the tables in features.py."""
