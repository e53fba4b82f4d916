"""Events and plans, shown in the terminal and written to files."""
