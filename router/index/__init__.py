"""The cluster's record of which replica holds which page, and of each page's retention."""
