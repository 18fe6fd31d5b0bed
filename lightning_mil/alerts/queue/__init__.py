"""The review queue: its state, ``monitor``, and the app of ``serve``."""
