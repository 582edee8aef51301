"""Drawing responses from a decoder and scoring them, under one definition of their probability."""
