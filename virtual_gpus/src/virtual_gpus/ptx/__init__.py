"""Translates a PTX kernel to C. It uses only the standard library, and runs as a process of its own."""
