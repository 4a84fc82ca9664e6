"""The files of graph banks that do not come as MRP or PENMAN. Each module reads them as graphs, and writes them.

sentiment  opinions, in the JSON of SemEval-2022 task 10
sbn        the sequence notation of the Parallel Meaning Bank 5
sdp        the tables of SemEval-2015 task 18
"""
