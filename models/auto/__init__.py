"""Transformers' own model classes, built by shard, trained, sampled from and exported."""
