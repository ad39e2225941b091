"""Runs a function once per rank: what ranks post, how posts match, and who runs next."""
