"""What lets Int2Int's launch lines, notebooks and models go on working.

flags       shortened flags, its folders' names, and its hardware flags
folder      params.pkl, files that it left in a folder, and requeueing
log_lines   the form of its log
checkpoint  its weights, settings and optimiser state
"""
