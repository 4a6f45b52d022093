"""Feeds damaged copies of valid inputs to our parsers, each of which must succeed or raise `tw.Error`.

`tools/fuzz-parsers` is the command. `parsers.py` says how to add a parser.
"""
