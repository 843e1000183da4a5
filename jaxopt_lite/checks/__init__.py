"""When to stop, and whether the point is a solution. `plain` settles the usual case, and `verdict` every other."""
