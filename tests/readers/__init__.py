"""Every reader of users' text files, with a small file that it takes. Each returns plain values."""

from readers import caption, mrp, nmt, seq2seq, sl

READERS = nmt.READERS | seq2seq.READERS | sl.READERS | caption.READERS | mrp.READERS
