"""`d9mlint verify`: run a command more than once, compare the runs, and find where they part."""
