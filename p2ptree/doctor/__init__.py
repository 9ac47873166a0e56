"""Finds out why a machine's multi-GPU jobs hang, crawl or sum wrongly.

`examination` gathers Facts, in child processes. Each file of `checks` turns them into findings.
"""
