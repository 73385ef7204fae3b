"""Which files each platform's loader takes for a program, in its real order of search."""
