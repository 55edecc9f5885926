"""Running a model on photos, videos and splits."""
