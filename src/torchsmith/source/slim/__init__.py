"""A program with only the parts of libtorch that it uses, for `bundle --slim`."""
