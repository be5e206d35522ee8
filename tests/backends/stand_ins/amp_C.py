"""Stands in for apex's compiled extension. Without this file the stand-in apex is a Python-only install."""
