"""Parses the command line, calls one operation and prints. Nothing else prints or exits."""
