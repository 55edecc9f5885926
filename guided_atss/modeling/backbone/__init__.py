"""Networks that turn images into feature pyramids."""
