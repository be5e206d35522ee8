"""Reading and writing Hugging Face folders, without importing Transformers."""
