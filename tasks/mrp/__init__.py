"""Meaning graphs: file formats, the frameworks' conventions, label rules, decoding, and the MRP metric."""
