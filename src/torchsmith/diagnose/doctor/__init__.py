"""`doctor`: is this machine ready?"""
