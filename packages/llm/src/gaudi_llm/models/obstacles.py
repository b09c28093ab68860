"""What a trial on a small copy may find against a model. Each message is a plain reason, for the user."""


class Unpackable(Exception):
    """Why a model must run its own forward pass."""


class SeesAhead(Unpackable):
    """Its own forward pass is no cure: it would learn to copy the next token."""
