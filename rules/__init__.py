"""What d9mlint knows, as data: a page per rule and a table per library."""
