"""Reading and writing Hugging Face folders. accel's own families do that without Transformers."""
