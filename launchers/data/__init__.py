"""From the files people have to tokens and labels. Nothing here imports torch."""
