"""`python -m common.compare`: from run folders to a paper's table.

command    its flags
runs       reading runs, and grouping those that differ only in their seed
table      the table, as text, CSV, Markdown or LaTeX
picture    the curves
bootstrap  a paired test of two rows
"""
