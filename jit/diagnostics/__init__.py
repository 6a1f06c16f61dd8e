"""What lets a user look on: explanations, reports, progress and verification."""
