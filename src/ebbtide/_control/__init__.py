"""Talks to a running job's launcher.

A notebook's kernel may load this under another version of Python, so it uses no native module.
"""
