"""The planner's steps. Each settles a few settings on a `Draft`, and gives its reasons."""
