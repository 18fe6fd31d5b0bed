"""The callbacks that a task brings, and the progress that they keep in it."""
