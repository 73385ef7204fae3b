"""Reads facts from ELF, PE and Mach-O files without running them."""
