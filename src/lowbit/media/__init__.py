"""Images and video: decoding, and each model's preprocessing."""
