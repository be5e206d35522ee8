"""Stands in for NVIDIA's apex 25.05: its files, signatures and quirks, with the maths in plain torch."""
