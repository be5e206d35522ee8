"""The parts of a training step that every engine shares."""
