"""The store of responses. It holds bytes, and knows whose they are by digests."""
