"""From a config's files to a cached, encoded data set."""
