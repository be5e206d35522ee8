try:
    import amp_C  # noqa: F401

    available = True
except ImportError:
    available = False
