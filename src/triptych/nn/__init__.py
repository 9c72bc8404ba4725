"""This package holds what several models use: the text embedding, the token loss, beam search and sampling."""
