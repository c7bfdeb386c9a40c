"""Text in and out of a `TokenService`: the layer that the library and the HTTP API share."""
