"""accel against its peers. See docs/performance.md."""
