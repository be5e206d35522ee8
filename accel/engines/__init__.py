"""One file per way to run a step. `base.Engine` holds the step that they share."""
